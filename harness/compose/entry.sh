#!/bin/bash
# The `matrix` service. It starts as root, and runs trainmatrix as the owner of the checkout.
set -euo pipefail

fail() {
    echo "error: $1" >&2
    exit 3
}

find_engine() {
    if [ -S /run/engine.sock ]; then
        export DOCKER_HOST=unix:///run/engine.sock
    elif [[ ${DOCKER_HOST:-} == unix:///tmp/* ]]; then
        export DOCKER_HOST=unix:///host${DOCKER_HOST#unix://}
    elif [[ ${DOCKER_HOST:-} != tcp://* ]]; then
        fail "the engine's socket is not in this container; set TRAINMATRIX_SOCKET to its path on the engine's machine"
    fi
}

# A compose file that reserves GPUs does not start without them. So the service asks for none, and where the engine
# has some, it runs itself again in a container that sees them. That one shares its process space, and so ends with it.
hand_over_to_gpus() {
    local self image names
    self=$(grep -oE '[0-9a-f]{64}/(userdata/)?hostname' /proc/self/mountinfo | head -1 | cut -c1-64) || return 0
    image=$(docker inspect --format '{{.Image}}' "$self") || return 0
    docker run --rm --gpus all --network none --entrypoint true "$image" 2>/dev/null || return 0
    mapfile -t names < <(compgen -e | grep -v '^NVIDIA_' | sed 's/^/--env=/')
    exec docker run --rm --gpus all --network host --pid "container:$self" --volumes-from "$self" \
        "${names[@]}" "$image" with-gpus
}

become_owner() {
    local owner group groups
    owner=$(stat -c %u /project) group=$(stat -c %g /project)
    groups=$group
    if [[ $DOCKER_HOST == unix://* ]]; then
        groups+=,$(stat -c %g "${DOCKER_HOST#unix://}")
    fi
    [ "$(stat -c %u /cache)" = "$owner" ] || chown -R "$owner:$group" /cache
    exec setpriv --reuid "$owner" --regid "$group" --groups "$groups" bash "$0" as-owner
}

install_dependencies() {
    local folder
    folder=/cache/python-$({ cat pyproject.toml; python3 -VV; } | sha256sum | cut -c1-16)
    export PATH=$folder/bin:$PATH
    [ -e "$folder/whole" ] && return
    echo "installing trainmatrix's dependencies"
    python3 -m venv --clear "$folder"
    python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        >"$folder/requirements.txt"
    PIP_INDEX_URL=${PIP_INDEX_URL:-${UV_DEFAULT_INDEX:-}} "$folder/bin/pip" install --quiet --no-cache-dir \
        --disable-pip-version-check --requirement "$folder/requirements.txt" || fail "pip could not install them"
    touch "$folder/whole"
}

run_matrix() {
    export HOME=/cache/home TRAINMATRIX_CACHE=/cache/trainmatrix TRAINMATRIX_RUNTIME=docker
    export TRAINMATRIX_LOCKS=/host/tmp/trainmatrix-gpus PYTHONDONTWRITEBYTECODE=1
    if [ -s /run/ca.pem ]; then
        export PIP_CERT=/run/ca.pem SSL_CERT_FILE=/run/ca.pem GIT_SSL_CAINFO=/run/ca.pem
    fi
    mkdir -p "$HOME"
    install_dependencies
    # xargs splits words as a shell does, and runs none of them.
    local words arguments=()
    words=$(printf %s "${TRAINMATRIX_ARGS:-}" | xargs -r printf '%s\n') || {
        echo "error: TRAINMATRIX_ARGS cannot be split into words" >&2
        exit 2
    }
    [ -z "$words" ] || mapfile -t arguments <<<"$words"
    PYTHONPATH=/project/harness exec python -m trainmatrix run "${arguments[@]}"
}

case ${1:-} in
as-owner) run_matrix ;;
with-gpus) become_owner ;;
*)
    find_engine
    hand_over_to_gpus
    become_owner
    ;;
esac
