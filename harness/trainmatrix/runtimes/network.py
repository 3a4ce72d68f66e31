"""How this machine reaches packages: its proxy, mirrors and certificates, in the terms of uv, pip and apt."""

import configparser
import os
import shlex
import sys
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_BUNDLES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED_ON = ("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES", "UV_INDEX_STRATEGY")


@dataclass(frozen=True, kw_only=True)
class Network:
    """Its values may hold credentials: they go to child processes and build secrets, and nowhere else."""

    variables: Mapping[str, str]
    certificates: Path | None
    netrc: Path | None

    def with_index(self, url: str) -> Self:
        # A vendor's index also carries stale copies of common packages, which must not hide the locked ones.
        indexes = f"{url} {self.variables.get('UV_INDEX', '')}".strip()
        added = {"UV_INDEX": indexes, "UV_INDEX_STRATEGY": "unsafe-best-match"}
        return replace(self, variables={**self.variables, **added})

    def for_host(self) -> dict[str, str]:
        """The environment of a uv on this machine, where uv's own settings stand and may name local folders."""
        variables = {**self.variables, **os.environ}
        if "UV_INDEX" in self.variables:
            indexes = [*self.variables["UV_INDEX"].split(), *os.environ.get("UV_INDEX", "").split()]
            variables["UV_INDEX"] = " ".join(dict.fromkeys(indexes))
        if "UV_INDEX_URL" in os.environ and "UV_DEFAULT_INDEX" not in os.environ:
            variables.pop("UV_DEFAULT_INDEX", None)
        if self.certificates:
            variables.setdefault("SSL_CERT_FILE", str(self.certificates))
        return variables

    def script(self) -> str:
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in sorted(self.variables.items()))


def find_network(environ: Mapping[str, str]) -> Network:
    home = Path(environ.get("HOME") or Path.home())
    config = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")
    pip = _pip_settings(environ, home, config)
    uv_default, uv_extra = _uv_indexes(environ, config)

    variables = {name: environ[name] for name in _PASSED_ON if environ.get(name)}
    for name in _PROXIES:
        fallback = pip.get("proxy") if name in ("http_proxy", "https_proxy") else None
        if value := environ.get(name) or environ.get(name.upper()) or fallback:
            variables[name] = variables[name.upper()] = value
    if default := _remote(uv_default or pip.get("index-url", "")):
        variables["UV_DEFAULT_INDEX"] = default[0]
        variables["PIP_INDEX_URL"] = _without_name(default[0])
    if extra := _remote(uv_extra or pip.get("extra-index-url", "")):
        variables["UV_INDEX"] = " ".join(extra)
    if hosts := (environ.get("UV_INSECURE_HOST") or pip.get("trusted-host", "")).split():
        variables["UV_INSECURE_HOST"] = variables["PIP_TRUSTED_HOST"] = " ".join(hosts)
    for name, value in environ.items():
        if name.startswith("UV_INDEX_") and name.endswith(("_USERNAME", "_PASSWORD")) and name.isidentifier():
            variables[name] = value

    bundles = [*(environ.get(name) for name in _BUNDLES), pip.get("cert")]
    return Network(
        variables=variables,
        certificates=_first_file(bundles),
        netrc=_first_file([environ.get("NETRC") or str(home / ".netrc")]),
    )


def _first_file(paths: list[str | None]) -> Path | None:
    return next((Path(path).absolute() for path in paths if path and os.path.isfile(path)), None)


def _without_name(index: str) -> str:
    """uv also takes `name=URL`."""
    name, _, url = index.partition("=")
    return index if "/" in name else url


def _remote(indexes: str) -> list[str]:
    """A folder on this machine means nothing inside a build."""
    return [index for index in indexes.split() if urlsplit(_without_name(index)).scheme in ("http", "https")]


def _pip_settings(environ: Mapping[str, str], home: Path, config: Path) -> dict[str, str]:
    chosen = environ.get("PIP_CONFIG_FILE", "")
    usual = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", home / ".pip/pip.conf", config / "pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if chosen == os.devnull else [*usual, Path(sys.prefix, "pip.conf"), chosen]:
        with suppress(configparser.Error, UnicodeError):
            parser.read(str(path))
    settings = {key: value for part in ("global", "install") if part in parser for key, value in parser[part].items()}
    settings |= {name[4:]: value for name, value in environ.items() if name.startswith("PIP_") and value}
    return {key.lower().replace("_", "-"): value for key, value in settings.items()}


def _uv_indexes(environ: Mapping[str, str], config: Path) -> tuple[str, str]:
    """The default index, and the others."""
    default, extra = "", list[str]()
    for path in filter(None, ["/etc/uv/uv.toml", config / "uv/uv.toml", environ.get("UV_CONFIG_FILE")]):
        # uv itself reports a broken file, and better.
        with suppress(OSError, ValueError, KeyError):
            settings = tomllib.loads(Path(str(path)).read_text())
            default = settings.get("index-url", default)
            extra += settings.get("extra-index-url", [])
            for index in settings.get("index", []):
                named = f"{index['name']}={index['url']}" if "name" in index else index["url"]
                if index.get("default"):
                    default = named
                elif not index.get("explicit"):
                    extra.append(named)
    given = [environ.get("UV_INDEX", ""), environ.get("UV_EXTRA_INDEX_URL", "")]
    default = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL") or default
    return default, " ".join([*given, *extra]).strip()
