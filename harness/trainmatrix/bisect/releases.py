"""A package's releases, from the indexes and folders that uv or pip is configured with."""

import contextlib
import logging
import os
import re
import ssl
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from httpx2 import HTTPError
from packaging.version import InvalidVersion, Version
from unearth import Link, PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from trainmatrix.errors import MachineryError
from trainmatrix.runtimes.network import find_network
from trainmatrix.runtimes.tools import without_credentials

_SECONDS = 60.0


def list_releases(package: str, environ: Mapping[str, str]) -> dict[Version, str]:
    """Each release, oldest first, with the requirement that installs it. Yanked ones count: they are often the bad."""
    files: dict[Version, list[Link]] = defaultdict(list)
    try:
        with _finder(environ) as finder, _failing_loudly():
            for found in finder.find_all_packages(package, allow_yanked=True):
                with contextlib.suppress(InvalidVersion):
                    files[Version(found.version or "")].append(found.link)
    except (HTTPError, OSError, ValueError) as error:
        raise MachineryError(without_credentials(f"cannot list the releases of {package}: {error}")) from error
    return {version: _requirement(package, version, files[version]) for version in sorted(files)}


def _requirement(package: str, version: Version, links: list[Link]) -> str:
    # uv does not read pip's find-links, and a container sees no folder of this machine, so a lone file goes by path.
    paths = {link.file_path for link in links if link.is_file}
    return str(paths.pop()) if len(paths) == 1 and all(link.is_file for link in links) else f"{package}=={version}"


@contextlib.contextmanager
def _finder(environ: Mapping[str, str]) -> Iterator[PackageFinder]:
    network = find_network(environ)
    known, uv = {**network.variables, **environ}, _uv_settings(environ)

    def given(*names: str) -> list[str]:
        """The words of these variables, less the `name=` that uv takes before a URL."""
        return [re.sub(r"^[\w.-]+=", "", word) for name in names for word in known.get(name, "").split()]

    default = given("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")[:1]
    extra = given("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL")
    links = [
        *filter(None, known.get("UV_FIND_LINKS", "").split(",")),
        *given("PIP_FIND_LINKS"),
        *uv.get("find-links", []),
    ]
    offline = uv.get("no-index") or any(
        known.get(name, "").lower() in ("1", "true", "yes") for name in ("UV_NO_INDEX", "PIP_NO_INDEX", "UV_OFFLINE")
    )
    # uv takes plain HTTP from any index that it was given, where pip's rule would silently pass over it.
    plain = [urlsplit(url).netloc.rpartition("@")[2] for url in (*default, *extra, *links) if url.startswith("http:")]
    context = ssl.create_default_context()
    if network.certificates:
        context.load_verify_locations(network.certificates)
    with PyPIClient(trusted_hosts=given("UV_INSECURE_HOST") + plain, verify=context, timeout=_SECONDS) as client:
        client.auth = MultiDomainBasicAuth(prompting=False, index_urls=default + extra)
        client.follow_redirects = True
        finder = PackageFinder(cast(Fetcher, client), index_urls=map(_url, default), ignore_compatibility=True)
        for index in dict.fromkeys(extra):
            finder.add_index_url(_url(index))
        if offline:
            finder.sources.clear()
        for link in links:
            if "://" in link or os.path.exists(link):
                finder.add_find_links(link)
        yield finder


def _url(index: str) -> str:
    return index if "://" in index else Path(index).absolute().as_uri()


def _uv_settings(environ: Mapping[str, str]) -> dict[str, Any]:
    config = Path(environ.get("XDG_CONFIG_HOME") or Path(environ.get("HOME") or Path.home(), ".config"))
    try:
        settings = tomllib.loads(Path(environ.get("UV_CONFIG_FILE") or config / "uv/uv.toml").read_text())
    except (OSError, ValueError):
        return {}  # uv itself reports a broken file, and better.
    return settings | settings.get("pip", {})


@contextlib.contextmanager
def _failing_loudly() -> Iterator[None]:
    """unearth only logs that an index refused or failed, and a list with gaps would blame the wrong release."""

    def raise_unless_absent(entry: logging.LogRecord) -> bool:
        if entry.levelno >= logging.WARNING and "(404)" not in entry.getMessage():
            raise OSError(entry.getMessage())
        return False

    logger = logging.getLogger("unearth.collector")
    logger.addFilter(raise_unless_absent)
    try:
        yield
    finally:
        logger.removeFilter(raise_unless_absent)
