from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def batches(items: Sequence[T], size: int = 1000) -> list[Sequence[T]]:
    """Like ``itertools.batched()``, which Python has only from 3.12 on."""
    return [items[start : start + size] for start in range(0, len(items), size)]
