"""Random linear maps from tensors to a few numbers. Two sketches are about as far apart as their tensors."""

import contextlib
import random
from collections.abc import Iterator
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from trainmatrix_kit.probe.account import ROW_WIDTH, WIDTH

_SIGNS = 65_521
# Rows of WIDTH elements that are widened to float64 at once. On a CPU they stay in the cache.
_ROWS_AT_ONCE = {"cpu": 512}
# Of a larger sample, evenly spaced elements stand for all.
_ROW_ELEMENTS = 16_384


@contextlib.contextmanager
def unseen(tensor: torch.Tensor) -> Iterator[None]:
    """Keeps the probe's arithmetic from autograd, autocast and selective checkpointing."""
    with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False), _disable_current_modes():
        yield


@cache
def _signs(count: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """From Python's generator, which gives the same bits with every torch and on every device."""
    bits = f"{random.Random(count).getrandbits(count):0{count}b}"
    return (torch.frombuffer(bytearray(bits * 2, "ascii"), dtype=torch.uint8).to(device, dtype) - ord("0")) * 2 - 1


def sketch(elements: torch.Tensor, offset: int = 0) -> tuple[list[float], float]:
    """The sketch and the squared norm of a tensor's elements from `offset` on.

    The whole tensor is read as rows of WIDTH elements, which are added up with random signs.
    """
    flat = (elements.cpu() if elements.device.type == "mps" else elements).reshape(-1)
    signs = _signs(_SIGNS, flat.device, torch.float64)
    at_once = _ROWS_AT_ONCE.get(flat.device.type, _SIGNS) * WIDTH
    total, squares = signs.new_zeros(WIDTH), signs.new_zeros(())
    done = 0
    while done < flat.numel():
        row, lead = divmod(offset + done, WIDTH)
        chunk = flat[done : done + at_once - lead].double()
        done += len(chunk)
        squares += chunk @ chunk
        if (trail := -(lead + len(chunk)) % WIDTH) or lead:
            chunk = torch.nn.functional.pad(chunk, (lead, trail))
        rows = chunk.view(-1, WIDTH)
        total.addmv_(rows.T, signs[row % _SIGNS :][: len(rows)])
    return total.tolist(), squares.item()


def sketch_rows(batch: torch.Tensor) -> torch.Tensor:
    """A sketch for each sample. It stays on the device, so that nothing waits for it."""
    with unseen(batch):
        rows = batch.detach().reshape(len(batch), -1)
        # An odd stride does not keep meeting the same features.
        rows = rows[:, :: -(-rows.shape[1] // _ROW_ELEMENTS) | 1].float()
        signs = _signs(_ROW_ELEMENTS * ROW_WIDTH, rows.device, torch.float32).view(-1, ROW_WIDTH)
        return rows @ signs[: rows.shape[1]]
