import pytest

from trainmatrix_kit.checks import *  # noqa: F403

# transformers splits only its own models, so `tp` has the checks of test_tensor_parallel.py in place of these.
pytestmark = pytest.mark.cells("*/single", "*/ddp", "*/fsdp-*", "*/deepspeed-*")
