# Every image is `system` and then `packages` once for each folder on the way down: base, torch, deepspeed, say.
# trainmatrix builds each step by itself and names the step before it in PARENT, so that the layers are shared.
ARG PARENT

FROM ${PARENT} AS system
USER root
# Compilers and headers are for frameworks that build their operators on first use. Without libibverbs, NCCL
# would pass over InfiniBand in silence.
RUN --mount=type=bind,source=network.sh,target=/run/network.sh \
    --mount=type=secret,id=network --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    --mount=type=tmpfs,target=/run/trust \
    . /run/network.sh \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates g++ git ibverbs-providers libgomp1 libibverbs1 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && /usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: the base image needs Python 3.11 or newer")' \
    && /usr/bin/python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --quiet --no-cache-dir --disable-pip-version-check uv==0.13.15 \
    && /usr/bin/python3 -m venv --without-pip /opt/venv \
    && useradd --uid 10001 --user-group --create-home --shell /bin/bash trainmatrix
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:${PATH} LANG=C.UTF-8
# NVIDIA's entrypoint prints a banner to standard output, which belongs to the worker.
ENTRYPOINT []
CMD ["bash"]

# Only for --python VERSION. uv takes that version from the base image if it is there, and otherwise downloads it.
FROM ${PARENT} AS python
USER root
ARG PYTHON=3
RUN --mount=type=bind,source=network.sh,target=/run/network.sh \
    --mount=type=secret,id=network --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    --mount=type=tmpfs,target=/run/trust \
    . /run/network.sh \
    && rm -rf /opt/venv \
    && UV_PYTHON_INSTALL_DIR=/opt/python /opt/uv/bin/uv venv --no-cache --no-config --python "cpython@$PYTHON" /opt/venv

FROM ${PARENT} AS packages
USER root
# The context holds the lock and copies of local packages. It is writable because build backends write into sources.
RUN --mount=type=bind,target=/run/context,rw \
    --mount=type=secret,id=network --mount=type=secret,id=ca --mount=type=secret,id=netrc \
    --mount=type=tmpfs,target=/run/trust \
    cd /run/context \
    && . ./network.sh \
    && /opt/uv/bin/uv pip sync --no-cache --no-config --link-mode hardlink --compile-bytecode requirements.lock
USER trainmatrix
