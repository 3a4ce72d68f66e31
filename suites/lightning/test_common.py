from trainmatrix_kit.checks import *  # noqa: F403
