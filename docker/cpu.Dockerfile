# docker build -f docker/cpu.Dockerfile -t fgvc:cpu .
# docker run -p 8000:8000 -e FGVC_API_KEY -v "$PWD/models/dcl:/model:ro" fgvc:cpu
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/fgvc \
    && /opt/fgvc/bin/pip install --no-cache-dir --constraint constraints.txt ".[serve,cpu]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/fgvc /opt/fgvc
ENV PATH=/opt/fgvc/bin:$PATH FGVC_HOST=0.0.0.0 FGVC_BUNDLES=/model
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os, sys; c = h.HTTPConnection('127.0.0.1', int(os.getenv('FGVC_PORT', 8000))); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["fgvc-serve"]
