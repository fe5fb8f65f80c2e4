# Build from the repository's root: docker build -f docker/cuda.Dockerfile -t fedmia:cuda .
# The pinned torch brings its own CUDA libraries, and the host brings the driver.
FROM python:3.14-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton compiles a launcher for the random number kernel at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN sh /source/docker/install.sh /source

ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" FEDMIA_DATA=/data HOME=/home/fedmia
USER fedmia
WORKDIR /data
VOLUME ["/data", "/results"]
ENTRYPOINT ["fedmia"]
CMD ["run", "quickstart", "--out", "/results/quickstart", "--device", "cuda"]
