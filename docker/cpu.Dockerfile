# Build from the repository's root: docker build -f docker/cpu.Dockerfile -t calibrant .
FROM python:3.11-slim
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[registry,aws]" \
    && useradd --create-home --uid 10001 calibrant \
    && install -d -o calibrant /data
USER 10001
WORKDIR /data
# Probes and Prometheus come from outside the container.
ENV CALIBRANT_LISTEN=0.0.0.0
EXPOSE 9310 9311 9312
ENTRYPOINT ["calibrant"]
CMD ["run", "/config/calibrant.toml"]
