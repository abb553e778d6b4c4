# From the repository's root: docker build --file deploy/Dockerfile --tag streamer .
FROM python:3.14-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY streamer streamer
COPY docs/runbook.md docs/
RUN python -m venv /opt/streamer \
    && /opt/streamer/bin/pip install --no-cache-dir --constraint constraints.txt '.[aws,demo,gcs,registry,s3]'

FROM python:3.14-slim-trixie
COPY --from=build /opt/streamer /opt/streamer
RUN useradd --uid 10001 --user-group --no-create-home streamer \
    && install --directory --owner streamer --group streamer /var/lib/streamer /var/cache/streamer
ENV PATH=/opt/streamer/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/streamer \
    STREAMER_STATE_DIR=/var/lib/streamer/state \
    STREAMER_LISTEN=0.0.0.0:6066
USER 10001:10001
WORKDIR /var/lib/streamer
# Compiles the kernels for this CPU model. On another model, the worker compiles at startup for 30 to 40 seconds.
RUN python -m streamer.worker.precompile
VOLUME /var/lib/streamer
EXPOSE 6066
# /healthz passes while the worker compiles and restores, so the start period need not cover those phases.
HEALTHCHECK --interval=10s --start-period=1m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:6066/healthz', timeout=5)"]
ENTRYPOINT ["streamer"]
CMD ["run"]
