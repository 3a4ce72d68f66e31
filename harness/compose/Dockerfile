# What compose.yaml runs trainmatrix in. It holds no Python package, so no mirror or certificate is needed to build it.
ARG BASE=ubuntu:24.04
FROM ${BASE}
USER root
# Docker's client and buildx are packages of their own only in newer distributions; older clients have BuildKit inside.
RUN apt-get update -qq \
    && has() { apt-cache show "$1" 2>/dev/null | grep -q '^Version:' && echo "$1"; } \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates git python3 python3-venv $(has docker-cli || echo docker.io) $(has docker-buildx) \
    && rm -rf /var/lib/apt/lists/* /var/lib/docker
COPY harness/compose/entry.sh /entry.sh
ENV LANG=C.UTF-8 NVIDIA_VISIBLE_DEVICES=void
WORKDIR /project
ENTRYPOINT ["bash", "/entry.sh"]
