"""trainmatrix's nine checks. They train through adapter.py, and judge what it hands back."""

from trainmatrix_kit.checks import *  # noqa: F403
