"""Where the files that ship with trainmatrix are, in a checkout and in an installed wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

IMAGES = _DATA / "images"
SUITES = _DATA / "suites"
KIT = _PACKAGE.parent / "trainmatrix_kit"
TEMPLATE = _PACKAGE / "suite-template"
REPRO = _PACKAGE / "repro-template"
