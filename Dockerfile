FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/fleetwatch \
    && /opt/fleetwatch/bin/pip install --no-cache-dir --constraint requirements.lock ".[grpc]"

FROM python:3.11-slim
COPY --from=build /opt/fleetwatch /opt/fleetwatch
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data fleetwatch \
    && install -d -o fleetwatch -g fleetwatch -m 700 /data
ENV PATH=/opt/fleetwatch/bin:$PATH \
    FLEETWATCH_DB=/data/fleetwatch.duckdb \
    FLEETWATCH_LOG_FORMAT=json
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 4317 4318
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4318); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
# Listening beyond loopback needs a token: set FLEETWATCH_INGEST_TOKEN, _VIEWER_TOKEN or _OPERATOR_TOKEN.
ENTRYPOINT ["fleetwatch"]
CMD ["serve", "--host", "0.0.0.0", "--grpc-port", "4317"]
