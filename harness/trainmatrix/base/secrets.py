"""Keeping secrets out of everything that a run writes or prints."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from trainmatrix.base.errors import TrainmatrixError
from trainmatrix_kit.wire.masking import MASK, Masker, is_secret, mask_urls

__all__ = ["MASK", "Masker", "is_secret", "mask_urls", "masking_errors", "secret_arguments"]


@contextlib.contextmanager
def masking_errors(masker: Masker) -> Iterator[None]:
    """Masks the message of an error on its way to the user."""
    try:
        yield
    except TrainmatrixError as error:
        error.args = (masker.text(str(error)),)
        raise


def secret_arguments(words: Sequence[str]) -> dict[str, str]:
    """The values of a script's options such as --hub-token, as variables of those names would hold them."""
    flat = [part for word in words for part in (word.split("=", 1) if word.startswith("-") else [word])]
    found = (
        (re.fullmatch(r"-+([\w-]*(token|secret|password|key))", flag, re.I), value) for flag, value in pairwise(flat)
    )
    # A short token or key may be a tokenizer's or a dataset's.
    return {
        flag[1]: value
        for flag, value in found
        if flag and not value.startswith("-") and (len(value) >= 12 or flag[2].lower() in ("secret", "password"))
    }
