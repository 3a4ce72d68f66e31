"""How this machine reaches packages: its proxy, mirrors and certificates, in the terms of uv, pip and apt."""

import configparser
import os
import re
import shlex
import ssl
import sys
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_BUNDLES = ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PASSED_ON = ("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES", "UV_PYTHON_INSTALL_MIRROR")
# Where Debian, Fedora and SUSE keep the system's certificates. A Python that uv installed may know none of them.
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")
# uv's name for pip's rule, which takes the best release of all indexes, where uv stops at the first that has any.
_LIKE_PIP = "unsafe-best-match"


@dataclass(frozen=True)
class Index:
    url: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """uv also takes `name=URL`."""
        named = re.fullmatch(r"([\w.-]+)=(.+)", text)
        return cls(named[2], named[1]) if named else cls(text)

    def __str__(self) -> str:
        return f"{self.name}={self.url}" if self.name else self.url

    @property
    def remote(self) -> bool:
        """A folder on this machine means nothing inside a build."""
        return urlsplit(self.url).scheme in ("http", "https")


@dataclass(frozen=True, kw_only=True)
class Indexes:
    """Where one installer, or both together, look for packages."""

    default: Index | None
    extra: tuple[Index, ...]
    links: tuple[str, ...]
    only_links: bool


@dataclass(frozen=True, kw_only=True)
class Network:
    """Its values may hold credentials: they go to child processes and build secrets, and nowhere else."""

    # All that a uv with no configuration needs, as inside a build.
    variables: Mapping[str, str]
    # Those of `variables` that a uv on this machine reads from its own settings, which say more than a variable can.
    known_to_uv: frozenset[str]
    indexes: Indexes
    certificates: Path | None
    netrc: Path | None

    def with_index(self, url: str) -> Self:
        # A vendor's index also carries stale copies of common packages, which must not hide the locked ones.
        added = {"UV_INDEX": f"{url} {self.variables.get('UV_INDEX', '')}".strip(), "UV_INDEX_STRATEGY": _LIKE_PIP}
        return self.with_variables(added)

    def with_variables(self, added: Mapping[str, str]) -> Self:
        return replace(self, variables={**self.variables, **added}, known_to_uv=self.known_to_uv - added.keys())

    def for_host(self) -> dict[str, str]:
        """The environment of a uv on this machine, where uv's own settings stand and may name local folders."""
        added = {**self.variables, **({"SSL_CERT_FILE": str(self.certificates)} if self.certificates else {})}
        added = {name: value for name, value in added.items() if name not in self.known_to_uv}
        if "UV_INDEX" in added:
            indexes = [*added["UV_INDEX"].split(), *os.environ.get("UV_INDEX", "").split()]
            added["UV_INDEX"] = " ".join(dict.fromkeys(indexes))
        return {**os.environ, **added}

    def script(self) -> str:
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in sorted(self.variables.items()))

    def credentials(self, index: Index) -> tuple[str, str] | None:
        """The user and password that uv's variables give for a named index."""
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', index.name.upper())}"
        user, password = (self.variables.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
        return (user, password) if index.name and (user or password) else None


def find_network(environ: Mapping[str, str], platform: str = sys.platform) -> Network:
    """uv's settings come first, and pip's fill in what they leave open."""
    home = Path(environ.get("HOME") or Path.home())
    pip, uv = _pip_settings(environ, home, platform), _uv_settings(environ, home)
    of_pip, of_uv = _pip_indexes(pip), _uv_indexes(uv, environ)
    default, extra = of_uv.default or of_pip.default, [each for each in of_uv.extra or of_pip.extra if each.remote]
    strategy = environ.get("UV_INDEX_STRATEGY") or uv.get("index-strategy")
    insecure = environ.get("UV_INSECURE_HOST", "").split() or _texts(uv.get("allow-insecure-host"))
    system = any(_true(environ.get(name)) for name in ("UV_SYSTEM_CERTS", "UV_NATIVE_TLS"))
    system = system or bool(uv.get("system-certs") or uv.get("native-tls"))

    variables = {name: environ[name] for name in _PASSED_ON if environ.get(name)}
    for name in _PROXIES:
        fallback = pip.get("proxy") if name in ("http_proxy", "https_proxy") else None
        if value := environ.get(name) or environ.get(name.upper()) or fallback:
            variables[name] = variables[name.upper()] = value
    if default and default.remote:
        variables |= {"UV_DEFAULT_INDEX": str(default), "PIP_INDEX_URL": default.url}
    if extra:
        variables["UV_INDEX"] = " ".join(map(str, extra))
    if strategy or (extra and not of_uv.extra):
        variables["UV_INDEX_STRATEGY"] = str(strategy or _LIKE_PIP)
    if hosts := insecure or pip.get("trusted-host", "").split():
        variables["UV_INSECURE_HOST"] = variables["PIP_TRUSTED_HOST"] = " ".join(hosts)
    for name, value in environ.items():
        if name.startswith("UV_INDEX_") and name.endswith(("_USERNAME", "_PASSWORD")) and name.isidentifier():
            variables[name] = value

    own = {
        "UV_DEFAULT_INDEX": of_uv.default,
        "UV_INDEX": of_uv.extra,
        "UV_INSECURE_HOST": insecure,
        "SSL_CERT_FILE": system or environ.get("SSL_CERT_FILE"),
    }
    bundles = [*(environ.get(name) for name in _BUNDLES), pip.get("cert")]
    if system:
        bundles += [*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().cafile]
    return Network(
        variables=variables,
        known_to_uv=frozenset(name for name, value in own.items() if value),
        indexes=Indexes(
            default=default,
            extra=tuple(dict.fromkeys([*of_uv.extra, *of_pip.extra])),
            links=(*of_uv.links, *of_pip.links),
            only_links=of_uv.only_links or of_pip.only_links,
        ),
        certificates=_first_file(bundles),
        netrc=_first_file([environ.get("NETRC") or str(home / ".netrc")]),
    )


def _first_file(paths: Iterable[str | Path | None]) -> Path | None:
    return next((Path(path).absolute() for path in paths if path and os.path.isfile(path)), None)


def _true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "t", "yes", "y", "on")


def _texts(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []


def _config_folders(environ: Mapping[str, str], home: Path) -> tuple[list[Path], Path]:
    """The system's, and the user's."""
    system = [Path(each) for each in (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep) if each]
    return [*system, Path("/etc")], Path(environ.get("XDG_CONFIG_HOME") or home / ".config")


def _pip_settings(environ: Mapping[str, str], home: Path, platform: str) -> dict[str, str]:
    """The files that pip reads, in its order, and then its variables."""
    if platform == "darwin":
        system = [Path("/Library/Application Support/pip/pip.conf"), Path("/opt/homebrew/share/pip/pip.conf")]
        native = home / "Library/Application Support/pip"
        user = (native if os.path.isdir(native) else home / ".config/pip") / "pip.conf"
    else:
        folders, config = _config_folders(environ, home)
        system, user = (
            [*(each / "pip/pip.conf" for each in folders[:-1]), Path("/etc/pip.conf")],
            config / "pip/pip.conf",
        )
    chosen = environ.get("PIP_CONFIG_FILE", "")
    users = [] if os.path.exists(chosen) else [home / ".pip/pip.conf", user]
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if chosen == os.devnull else [*system, *users, Path(sys.prefix, "pip.conf"), chosen]:
        with suppress(configparser.Error, UnicodeError):
            parser.read(str(path))
    found = [item for part in ("global", "install") if part in parser for item in parser[part].items()]
    found += [(name[4:], value) for name, value in environ.items() if name.startswith("PIP_") and value]
    return {key.lower().replace("_", "-"): value for key, value in found}


def _pip_indexes(pip: Mapping[str, str]) -> Indexes:
    return Indexes(
        default=next(map(Index, pip.get("index-url", "").split()), None),
        extra=tuple(map(Index, pip.get("extra-index-url", "").split())),
        links=tuple(pip.get("find-links", "").split()),
        only_links=_true(pip.get("no-index")),
    )


def _uv_settings(environ: Mapping[str, str], home: Path) -> dict[str, Any]:
    """uv.toml as `uv pip` reads it: the user's before the system's, or only the one that UV_CONFIG_FILE names."""
    folders, config = _config_folders(environ, home)
    if chosen := environ.get("UV_CONFIG_FILE"):
        paths = [Path(chosen)]
    elif _true(environ.get("UV_NO_CONFIG")):
        paths = []
    else:
        paths = [*filter(None, [_first_file(each / "uv/uv.toml" for each in folders)]), config / "uv/uv.toml"]
    merged: dict[str, Any] = {}
    for path in paths:
        # uv itself reports a broken file, and better.
        with suppress(OSError, ValueError, TypeError):
            settings = tomllib.loads(path.read_text())
            for key, value in [*settings.items(), *dict(settings.get("pip", {})).items()]:
                merged[key] = value + merged.get(key, []) if isinstance(value, list) else value
    return merged


def _uv_indexes(uv: Mapping[str, Any], environ: Mapping[str, str]) -> Indexes:
    def given(*names: str) -> list[Index]:
        return [Index.parse(word) for name in names for word in environ.get(name, "").split()]

    defaults, extra = given("UV_DEFAULT_INDEX", "UV_INDEX_URL"), given("UV_INDEX", "UV_EXTRA_INDEX_URL")
    links = [*filter(None, environ.get("UV_FIND_LINKS", "").split(",")), *_texts(uv.get("find-links"))]
    with suppress(TypeError, KeyError):
        for table in uv.get("index", []):
            index = Index(str(table["url"]), str(table.get("name", "")))
            if table.get("explicit"):
                continue
            if table.get("format") == "flat":
                links.append(index.url)
            else:
                (defaults if table.get("default") else extra).append(index)
    defaults += [Index(str(uv["index-url"]))] if "index-url" in uv else []
    extra += map(Index, _texts(uv.get("extra-index-url")))
    offline = any(_true(environ.get(name)) for name in ("UV_NO_INDEX", "UV_OFFLINE"))
    return Indexes(
        default=next(iter(defaults), None),
        extra=tuple(extra),
        links=tuple(links),
        only_links=offline or bool(uv.get("no-index") or uv.get("offline")),
    )
