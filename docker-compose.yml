# docker compose up -d              the backends
# docker compose run --rm demo      the backends, with the demo's traces and metrics in them
name: otel-gpuprof

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.159.0
    command: [--config=/etc/collector.yaml]
    volumes:
      - ./deploy/collector.yaml:/etc/collector.yaml:ro
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    depends_on: [jaeger, tempo, prometheus]

  jaeger:
    image: jaegertracing/jaeger:2.20.0
    command: [--config=/etc/jaeger.yaml]
    volumes:
      - ./deploy/jaeger.yaml:/etc/jaeger.yaml:ro
      - ./deploy/jaeger-ui.js:/etc/jaeger-ui.js:ro
    ports:
      - 127.0.0.1:16686:16686

  tempo:
    image: grafana/tempo:3.0.4
    command: [-target=all, -config.file=/etc/tempo.yaml]
    volumes:
      - ./deploy/tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo
    ports:
      - 127.0.0.1:3200:3200

  prometheus:
    image: prom/prometheus:v3.14.0
    command:
      - --config.file=/etc/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
      # A zero at each series' start gives a rate to a run that exports only once.
      - --enable-feature=created-timestamp-zero-ingestion
    volumes:
      - ./deploy/prometheus.yaml:/etc/prometheus.yaml:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana:13.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_USERS_VIEWERS_CAN_EDIT: "true" # opens Explore, where a trace is shown
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/otel-gpuprof.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/otel-gpuprof.yaml:ro
      - ./deploy/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/otel-gpuprof.yaml:ro
      - ./deploy/grafana/dashboard.json:/etc/dashboards/otel-gpuprof.json:ro
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [tempo, prometheus]

  demo:
    profiles: [demo]
    build:
      context: .
      dockerfile: deploy/demo.Dockerfile
    command:
      - bash
      - -c
      # The Collector's image has no shell to run a health check with, so wait for its port here.
      - >-
        timeout 60 bash -c 'until true </dev/tcp/collector/4318; do sleep 1; done' 2>/dev/null;
        exec otel-gpuprof demo --endpoint http://collector:4318
    depends_on: [collector, grafana]

volumes:
  tempo:
  prometheus:
