# docker compose up --exit-code-from matrix
# The service runs trainmatrix on the engine that runs the service. See docs/runtimes.md.
services:
  matrix:
    image: ${TRAINMATRIX_BASE_IMAGE:-ubuntu:24.04}
    user: root
    working_dir: /project
    entrypoint: [bash, harness/compose/service.sh]
    init: true
    network_mode: host
    environment:
      - TRAINMATRIX_ARGS
      - TRAINMATRIX_BASE_IMAGE
      - TRAINMATRIX_PADDLE_INDEX
      - DOCKER_HOST
      - NVIDIA_VISIBLE_DEVICES=void
      - PIP_INDEX_URL
      - PIP_EXTRA_INDEX_URL
      - PIP_TRUSTED_HOST
      - UV_DEFAULT_INDEX
      - UV_INDEX
      - http_proxy=${http_proxy:-${HTTP_PROXY:-}}
      - https_proxy=${https_proxy:-${HTTPS_PROXY:-}}
      - no_proxy=${no_proxy:-${NO_PROXY:-}}
    volumes:
      - .:/project
      - cache:/cache
      - ${PIP_CERT:-${SSL_CERT_FILE:-${REQUESTS_CA_BUNDLE:-/dev/null}}}:/run/ca.pem:ro
      # GPU leases are files in /tmp, shared with the other runs on this machine.
      - /tmp:/host/tmp
      # Compose cannot take the path out of DOCKER_HOST. Where that is set, this is /dev/null and not the wrong engine.
      - type: bind
        source: ${TRAINMATRIX_SOCKET:-/var/run/docker.sock${DOCKER_HOST:+/../../../dev/null}}
        target: /run/engine.sock

volumes:
  cache:
