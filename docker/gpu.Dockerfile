# Build from the repository's root: docker build -f docker/gpu.Dockerfile -t calibrant-gpu .
# Run with --gpus all. Mount a volume on /home/calibrant/.cache to build the engine only once.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/calibrant
ENV PATH=/opt/calibrant/bin:$PATH
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[tensorrt,registry,aws]" \
    && useradd --create-home --uid 10001 calibrant \
    && install -d -o calibrant /data /home/calibrant/.cache
USER 10001
WORKDIR /data
# Naming the backend makes a missing GPU an error, where auto would go on with the CPU.
ENV CALIBRANT_LISTEN=0.0.0.0 CALIBRANT_SCORER__BACKEND=tensorrt
EXPOSE 9310 9311 9312
ENTRYPOINT ["calibrant"]
CMD ["run", "/config/calibrant.toml"]
