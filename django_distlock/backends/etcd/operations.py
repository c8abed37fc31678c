"""The parts of a transaction, and how their results are read.

etcd stores only the stem of a claim's key, which later claims use again. The number
that completes it is its create revision.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from django_distlock.backends.ordered.keys import number_of

Fields = dict[str, Any]


def is_stem(key: str) -> bool:
    return key.endswith("_")


def stored(key: str) -> bytes:
    return key.rstrip("0123456789").encode()


def within(folder: str) -> Fields:
    # "0" is the character after "/".
    return {"key": f"{folder}/".encode(), "range_end": f"{folder}0".encode()}


def listing(folder: str) -> Fields:
    return {"request_range": within(folder) | {"keys_only": True}}


def lookup(key: str) -> Fields:
    return {"request_range": {"key": stored(key), "keys_only": True}}


def deletion(key: str) -> Fields:
    """Return a transaction that deletes this very key, or whatever has a bare stem."""
    stem = stored(key)
    if is_stem(key):
        same = {"key": stem, "target": "VERSION", "result": "GREATER", "version": 0}
    else:
        same = {"key": stem, "target": "CREATE", "create_revision": number_of(key)}
    return {"compare": [same], "success": [{"request_delete_range": {"key": stem}}]}


def oldest_first(pairs: Iterable[Any]) -> list[Any]:
    return sorted(pairs, key=attrgetter("create_revision"))


def key_of(pair: Any) -> str:
    return f"{pair.key.decode()}{pair.create_revision}"


def keys_in(result: Any) -> list[str]:
    return [key_of(pair) for pair in oldest_first(result.response_range.kvs)]
