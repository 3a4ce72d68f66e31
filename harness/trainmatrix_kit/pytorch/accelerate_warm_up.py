"""For a suite's `preload`: brings on what Accelerate otherwise imports late, on every rank of every cell."""

from trainmatrix_kit.imports import import_if_present
from trainmatrix_kit.pytorch import accelerate_deepspeed, deepspeed_warm_up, warm  # noqa: F401

import_if_present("transformers.integrations.deepspeed")
