"""Preloaded: does once, in the worker, what the ranks that train with DeepSpeed would otherwise do."""

from trainmatrix_kit.imports import import_if_present

# A cell that needs DeepSpeed will say so when it imports it, and the others can do without.
import_if_present("trainmatrix_kit.pytorch.deepspeed_warm_up", "trainmatrix_kit.pytorch.deepspeed_universal")
