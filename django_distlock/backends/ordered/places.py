"""Where a claim stands in its queue: its ``state``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Place:
    #: The whole key, once the store has named it.
    key = ""
    #: What the key lives and dies with: a ZooKeeper session or an etcd lease.
    session: Any = None
    #: On ZooKeeper, whether it made its folder, and so may be alone in it.
    alone = False
    #: On etcd, whether its removal has begun.
    leaving = False
    #: The nearest keys that are in its way, and whether they are all that are.
    near: Sequence[str] = ()
    sees_all = False

    def __init__(self, folder: str, stem: str) -> None:
        self.folder = folder
        self.stem = stem
