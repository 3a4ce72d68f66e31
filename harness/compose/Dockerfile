# trainmatrix's dependencies, for compose.yaml. Its own code comes from the mounted checkout.
ARG BASE
FROM ${BASE}
USER root
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates git python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/run/context \
    --mount=type=secret,id=network --mount=type=secret,id=ca --mount=type=tmpfs,target=/run/trust \
    cd /run/context \
    && . images/network.sh \
    && /usr/bin/python3 -m venv /opt/trainmatrix \
    && /usr/bin/python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        | /opt/trainmatrix/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --requirement /dev/stdin
ENV PATH=/opt/trainmatrix/bin:/cache/client/usr/bin:${PATH} LANG=C.UTF-8
ENV PYTHONPATH=/project/harness PYTHONDONTWRITEBYTECODE=1
ENV TRAINMATRIX_RUNTIME=docker TRAINMATRIX_CACHE=/cache/owner/trainmatrix TRAINMATRIX_LOCKS=/host/tmp/trainmatrix-gpus
WORKDIR /project
ENTRYPOINT ["python", "-m", "trainmatrix"]
