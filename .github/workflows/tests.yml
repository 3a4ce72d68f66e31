name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    env:
      # A hosted runner has no GPU, and too little disk for the CUDA base image.
      TRAINMATRIX_BASE_IMAGE: ubuntu:24.04
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v10.0.1
        with:
          python-version: ${{ matrix.python }}
      - run: docker pull "$TRAINMATRIX_BASE_IMAGE"
      - run: exec uvx nox -s lint tests
