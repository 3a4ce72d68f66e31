#!/bin/bash
# Only the trainmatrix command goes on PATH, so that the job's own Python stays as it was.
set -euo pipefail

home=$RUNNER_TEMP/trainmatrix
# A fixed Python, because the environments that a runner keeps between jobs belong to one.
UV_TOOL_DIR=$home/tools UV_TOOL_BIN_DIR=$home/bin \
    uv tool install --quiet --force --compile-bytecode --python 3.12 "$(cd "$(dirname "$0")/../../.." && pwd)"
echo "$home/bin" >>"$GITHUB_PATH"
