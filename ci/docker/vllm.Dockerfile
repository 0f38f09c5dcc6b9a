# vLLM's image with the client added. Build from the root of a clone. This has not been built by CI.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}
# The image may hold NVIDIA's package of the same name.
RUN --mount=type=bind,target=/src \
    python3 -m pip uninstall --yes modelexpress && python3 -m pip install --no-cache-dir "/src[nixl]"
