"""trainmatrix's common checks. They train through adapter.py, and judge what it returns."""

from trainmatrix_kit.checks import *  # noqa: F403
