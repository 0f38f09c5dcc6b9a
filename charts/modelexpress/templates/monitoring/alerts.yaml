{{- $alerts := .Values.monitoring.alerts }}
{{- if and .Values.monitoring.enabled $alerts.enabled }}
{{- $fleet := printf "fleet=%q" (include "modelexpress.fleet" .) }}
{{- $pod := "{{ $labels.namespace }}/{{ $labels.pod }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "modelexpress.name" (list . "alerts") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ .Values.monitoring.labels | default dict | toJson }}
spec:
  groups:
    - name: modelexpress-registry
      rules:
        - alert: ModelExpressRegistryDown
          expr: absent(mx_registry_store_up{ {{- $fleet }}})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No registry replica answers, so every worker that starts reads storage.
        - alert: ModelExpressStoreDown
          expr: min by (fleet) (mx_registry_store_up{ {{- $fleet }}}) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: A registry replica cannot write to its store.
        - alert: ModelExpressRegistrySlow
          expr: |
            histogram_quantile(0.9, sum by (fleet, le) (rate(mx_registry_call_seconds_bucket{ {{- $fleet }}}[5m]))) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: More than a tenth of the registry's calls take over 0.1 s.
        # Each worker calls GetMetadata once without its token, to learn whether the registry demands one.
        - alert: ModelExpressCallsRefused
          expr: |
            sum by (fleet, code) (
              rate(mx_registry_calls_total{ {{- $fleet }}, code!="OK", code!="UNAVAILABLE", method!="GetMetadata"}[5m])
            ) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The registry keeps refusing calls with {{ "{{ $labels.code }}" }}.
        - alert: ModelExpressTokenReviewsFail
          expr: sum by (fleet) (rate(mx_registry_token_reviews_total{ {{- $fleet }}, result="failed"}[3m])) > 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The registry cannot check ServiceAccount tokens, so new workers that have one read storage.

    # A worker loads once, so its counters are often at their last value when they are first scraped, and increase()
    # sees nothing. These rules look for a series that did not exist earlier. The day's range bridges gaps in scraping.
    - name: modelexpress-workers
      rules:
        - alert: ModelExpressDigestFailures
          expr: |
            sum by (fleet, namespace, pod) (
              increase(mx_digest_failures_total{ {{- $fleet }}}[30m]) > 0
              or mx_digest_failures_total{ {{- $fleet }}} > 0
              unless last_over_time(mx_digest_failures_total{ {{- $fleet }}}[1d] offset 30m)
            )
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s received damaged pieces, and did not use them." $pod | quote }}
        # The first replica of a model or of a new id reads storage for the three reasons that are left out.
        - alert: ModelExpressFellBackToStorage
          expr: |
            count by (fleet, reason) (
              mx_loads_total{ {{- $fleet }}, origin="storage", reason!~"no_source|near_miss|other_layout"} > 0
              unless last_over_time(mx_loads_total{ {{- $fleet }}, origin="storage"}[1d] offset 30m) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: {{ quote "{{ $value }} ranks read storage for the reason {{ $labels.reason }}." }}
        - alert: ModelExpressManyStorageLoads
          expr: |
            count by (fleet) (
              count by (fleet, namespace, pod) (
                mx_loading{ {{- $fleet }}, state="storage"} > 0
                or mx_loads_total{ {{- $fleet }}, origin="storage"} > 0
                unless last_over_time(mx_loads_total{ {{- $fleet }}, origin="storage"}[1d] offset 1h) > 0
              )
            ) > {{ int $alerts.storagePodsPerHour }}
          labels: {severity: warning}
          annotations:
            summary: {{ quote "{{ $value }} pods have read storage within an hour." }}
        # The range bridges the moment between two states.
        - alert: ModelExpressSlowLoad
          expr: max by (fleet, namespace, pod) (max_over_time(mx_loading{ {{- $fleet }}}[1m])) > 0
          for: {{ int $alerts.slowLoadMinutes }}m
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has been loading for over %d minutes." $pod (int $alerts.slowLoadMinutes) | quote }}
        - alert: ModelExpressNotSharing
          expr: |
            count by (fleet, namespace, pod) (
              mx_shares{ {{- $fleet }}} == 0
              and on (namespace, pod, process) mx_loads_total{ {{- $fleet }}, origin!="failed"} > 0
            )
          for: 30m
          labels: {severity: info}
          annotations:
            summary: {{ printf "%s has loaded, but offers no weights to its peers." $pod | quote }}
{{- end }}
