"""Two requests that ZooKeeper has and kazoo lacks, in kazoo's own form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kazoo.exceptions import EXCEPTIONS
from kazoo.protocol import serialization as wire

#: Flags of a new node. The server removes a container that is left empty.
PERSISTENT, EPHEMERAL_SEQUENTIAL, CONTAINER = 0, 3, 4
ANY_VERSION = -1
#: The kind of a result that is an error.
FAILED = -1

Read = tuple[Any, int]


def failed(result: object) -> bool:
    return isinstance(result, Exception)


def _nothing(data: bytes, offset: int) -> Read:
    return True, offset


def _number(data: bytes, offset: int) -> Read:
    return wire.int_struct.unpack_from(data, offset)[0], offset + wire.int_struct.size


def _error(data: bytes, offset: int) -> Read:
    code, offset = _number(data, offset)
    return EXCEPTIONS[code](), offset


def _children(data: bytes, offset: int) -> Read:
    count, offset = _number(data, offset)
    names = []
    for _ in range(count):
        name, offset = wire.read_string(data, offset)
        names.append(name)
    return names, offset


def _buffer_and_stat(data: bytes, offset: int) -> Read:
    value, offset = wire.read_buffer(data, offset)
    stat = wire.ZnodeStat._make(wire.stat_struct.unpack_from(data, offset))
    return (value, stat), offset + wire.stat_struct.size


READERS: dict[int, Callable[[bytes, int], Read]] = {
    FAILED: _error,
    wire.Create.type: wire.read_string,
    wire.Create2.type: _buffer_and_stat,
    wire.Delete.type: _nothing,
    wire.CheckVersion.type: _nothing,
    wire.GetChildren.type: _children,
    wire.GetData.type: _buffer_and_stat,
}


class Writes:
    """A transaction. Unlike kazoo's, it can read the answer to creating a container."""

    type: int = wire.Transaction.type

    def __init__(self, operations: Sequence[Any]) -> None:
        self.operations = operations

    def serialize(self) -> bytes:
        return bytes(wire.Transaction(self.operations).serialize())

    @staticmethod
    def deserialize(data: bytes, offset: int) -> list[Any]:
        """Return a result or an exception for each operation."""
        results: list[Any] = []
        while True:
            kind, done, _ = wire.multiheader_struct.unpack_from(data, offset)
            if done:
                return results
            result, offset = READERS[kind](data, offset + wire.multiheader_struct.size)
            results.append(result)


class Reads(Writes):
    """Many ``GetData`` and ``GetChildren`` in one request (ZooKeeper 3.6)."""

    type = 22
