# Build from the repository's root: docker build -f docker/cpu.Dockerfile -t fedmia:cpu .
FROM python:3.14-slim

COPY . /source
# The default torch build for Linux includes several GB of CUDA libraries.
RUN sh /source/docker/install.sh /source --torch-backend cpu

ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" FEDMIA_DATA=/data HOME=/home/fedmia
USER fedmia
WORKDIR /data
VOLUME ["/data", "/results"]
ENTRYPOINT ["fedmia"]
CMD ["run", "quickstart", "--out", "/results/quickstart"]
