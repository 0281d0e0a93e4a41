FROM python:3.15 AS build
COPY . /source
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir /source

FROM python:3.15-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
USER nobody
CMD ["otel-gpuprof", "demo"]
