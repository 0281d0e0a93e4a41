receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

exporters:
  jaeger_storage_exporter:
    trace_storage: recent

extensions:
  jaeger_storage:
    backends:
      recent:
        memory:
          max_traces: 100000 # Jaeger's default; one import can send thousands
  jaeger_query:
    storage:
      traces: recent
    http:
      endpoint: 0.0.0.0:16686
    ui:
      config_file: /etc/jaeger-ui.js

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
