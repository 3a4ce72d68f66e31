# Sourced by each build step. The proxy, mirror and certificates come as secrets and stay out of the layer.
if [ -s /run/secrets/network ]; then
    . /run/secrets/network
fi
if [ -s /run/secrets/netrc ]; then
    export NETRC=/run/secrets/netrc
fi
if [ -s /run/secrets/ca ]; then
    bundle=/run/trust/bundle.pem
    { cat /run/secrets/ca; echo; cat /etc/ssl/certs/ca-certificates.crt 2>/dev/null || true; } >$bundle
    echo "Acquire::https::CaInfo \"$bundle\";" >/run/trust/apt.conf
    export SSL_CERT_FILE=$bundle PIP_CERT=$bundle REQUESTS_CA_BUNDLE=$bundle GIT_SSL_CAINFO=$bundle
    export APT_CONFIG=/run/trust/apt.conf
fi
