"""What the ZooKeeper backend needs and kazoo does not publish.

That is the session timeout that the server granted, a way to leave a session without
closing it, and the request that reads many nodes at once, which came with 3.6.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kazoo.exceptions import EXCEPTIONS
from kazoo.protocol.serialization import (
    GetChildren,
    GetData,
    MultiHeader,
    Transaction,
    int_struct,
    read_buffer,
    read_string,
    stat_struct,
)
from kazoo.protocol.states import ZnodeStat


def on_login(client: Any, callback: Callable[[float], None]) -> None:
    """After each login, pass the session timeout that was granted, in seconds.

    A server may grant less than was asked for, and a holder must stop trusting its
    lock by then. No request is sent before the callback has run, so if a later kazoo
    bypasses this hook, every lock fails rather than outlast its session.
    """
    connection = client._connection
    connect = connection._connect

    def connect_and_report(*address: Any) -> tuple[float, float]:
        read_timeout, connect_timeout = connect(*address)
        # kazoo keeps only two thirds of the granted milliseconds.
        callback(round(read_timeout * 3 / 2) / 1000)
        return read_timeout, connect_timeout

    connection._connect = connect_and_report


def forget_session(client: Any) -> None:
    """Have the next login begin a new session. The old one is left to expire."""
    client._reset_session()


@dataclass
class MultiRead:
    """One request for the children, or else the data and stat, of many nodes.

    Its result has an item for each path: what ``get_children()`` or ``get()`` would
    return, or the error that they would raise. Through those, each node costs a
    request of its own, and listing 5,000 locks takes more than a second.
    """

    #: The request's number in ZooKeeper's protocol.
    type: ClassVar[int] = 22

    paths: Sequence[str]
    children: bool = False

    def __call__(self, client: Any) -> Any:
        """Send it, as the client's ``*_async()`` methods send theirs."""
        result = client.handler.async_result()
        client._call(self, result)
        return result

    def serialize(self) -> Any:
        read = GetChildren if self.children else GetData
        return Transaction([read(path, None) for path in self.paths]).serialize()

    def deserialize(self, reply: bytes, offset: int) -> list[Any]:
        read = _read_children if self.children else _read_node
        results = []
        for _ in self.paths:
            header, offset = MultiHeader.deserialize(reply, offset)
            if header.err:
                result = EXCEPTIONS[header.err]()
                offset += int_struct.size
            else:
                result, offset = read(reply, offset)
            results.append(result)
        return results


def _read_children(reply: bytes, offset: int) -> tuple[Any, int]:
    """Read a count, and that many names."""
    (count,) = int_struct.unpack_from(reply, offset)
    offset += int_struct.size
    names = []
    for _ in range(count):
        name, offset = read_string(reply, offset)
        names.append(name)
    return names, offset


def _read_node(reply: bytes, offset: int) -> tuple[Any, int]:
    data, offset = read_buffer(reply, offset)
    stat = ZnodeStat(*stat_struct.unpack_from(reply, offset))
    return (data, stat), offset + stat_struct.size
