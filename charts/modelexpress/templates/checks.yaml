{{- /* What values.schema.json cannot say, or cannot say with a remedy. */}}
{{- $store := .Values.store }}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- fail "The release's name begins the names of Services, so start it with a letter and use no dots." }}
{{- end }}
{{- if not .Values.image.repository }}
  {{- fail "Set image.repository to the image that you built from ci/docker/registry.Dockerfile." }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" .Values.image.repository }}
  {{- fail "image.repository ends in a tag or digest. Move that to image.tag." }}
{{- end }}
{{- if and (eq $store.type "memory") (gt (int .Values.registry.replicas) 1) }}
  {{- fail "With store.type=memory, replicas share nothing. Set registry.replicas=1, or use a store." }}
{{- end }}
{{- if and (ne $store.type "external") (or $store.url $store.existingSecret) }}
  {{- fail "store.url and store.existingSecret name a store of your own, so set store.type=external." }}
{{- end }}
{{- if and (eq $store.type "external") (eq (empty $store.url) (empty $store.existingSecret)) }}
  {{- fail "With store.type=external, set exactly one of store.url and store.existingSecret." }}
{{- end }}
{{- if and (eq $store.type "valkey") .Values.auth.existingSecret }}
  {{- with (lookup "v1" "Secret" .Release.Namespace .Values.auth.existingSecret).data }}
    {{- if not (regexMatch "^[A-Za-z0-9._~-]+$" (get . "valkey-password" | b64dec)) }}
      {{- fail "auth.existingSecret needs a valkey-password of letters and digits, with no newline, since it goes into a URL." }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $name, $value := .Values.registry.env }}
  {{- if regexMatch "^(MX_(AUTH_TOKEN|AUTH_TOKEN_PATH|SERVICE_ACCOUNTS|TOKEN_AUDIENCE|TLS_DIR|TLS_MUTUAL|METADATA_BACKEND|METRICS_PORT|SERVER_ADDRESS)|REDIS_URL|VALKEY_PASSWORD)$" $name }}
    {{- fail (printf "Remove registry.env.%s. The chart sets that itself, from auth, tls and store." $name) }}
  {{- end }}
{{- end }}
{{- range $name, $value := (.Values.holder | default dict).env }}
  {{- if regexMatch "^MX_(AUTH_TOKEN|AUTH_TOKEN_PATH|TLS_DIR|TLS_MUTUAL|METRICS_PORT|SERVER_ADDRESS|TOPOLOGY)$" $name }}
    {{- fail (printf "Remove holder.env.%s. The chart sets that itself." $name) }}
  {{- end }}
{{- end }}
