# The registry and the commands, without torch. Build from the root of a clone. This has not been built by CI.
FROM python:3.12-slim
RUN --mount=type=bind,target=/src pip install --no-cache-dir /src
USER 65532:65532
EXPOSE 8001 9401
ENTRYPOINT ["modelexpress"]
CMD ["serve", "--host", "0.0.0.0"]
