"""Compiling an environment's bytecode, without repeating what another environment has compiled."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def borrow_bytecode(packages: Path, others: Sequence[Path]) -> int:
    """Link the bytecode of each source file that is the very same file in another site-packages. Returns how many.

    uv hardlinks from its cache, so most are. Python corrects the file name inside bytecode as it loads it.
    """
    borrowed = 0
    lenders = {str(packages): [str(other) for other in others]}
    for folder, folders, files in os.walk(packages):
        here = lenders.pop(folder)
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in folders:
            lenders[os.path.join(folder, name)] = [path for each in here if os.path.isdir(path := f"{each}/{name}")]
        for name in files:
            if name.endswith(".py"):
                borrowed += any(_borrow(folder, lender, name) for lender in here)
    return borrowed


def _borrow(folder: str, lender: str, name: str) -> bool:
    compiled = f"__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc"
    with suppress(OSError):
        if os.path.samefile(f"{folder}/{name}", f"{lender}/{name}"):
            os.makedirs(f"{folder}/__pycache__", exist_ok=True)
            os.link(f"{lender}/{compiled}", f"{folder}/{compiled}")
            return True
    return False
