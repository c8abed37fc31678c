"""One connection to Redis.

redis-py opens it, with all that it knows of TLS, passwords and Sentinel. After that
only hiredis stands between us and the socket, which halves the cost of a command
and keeps a cache's serializers, retries and timeouts out of it.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

import hiredis
import redis

from django_distlock.backends.redis.script import SOURCE, Command
from django_distlock.process import disown_socket

_NOT_YET = object()
_pack: Any = hiredis.pack_command


class Refusal(OSError):
    """An error reply."""


class Wire:
    """Raises ``OSError``, after which it must be closed."""

    def __init__(self, connection: Any, patience: float) -> None:
        try:
            connection.connect()
        except redis.RedisError as error:
            raise ConnectionError(str(error)) from error
        self._connection = connection
        self._socket: socket.socket = connection._sock
        self._reader = hiredis.Reader(
            protocolError=ConnectionError, replyError=Refusal, notEnoughData=_NOT_YET
        )
        self._patience = 0.0
        self.fd = self._socket.fileno()
        # A server that forgets the script fails a call, which brings a new Wire.
        self.call([(b"SCRIPT", b"LOAD", SOURCE)], patience)

    def call(self, commands: Sequence[Command], patience: float) -> list[Any]:
        self.send(commands, patience)
        return [self.read() for _ in commands]

    def send(self, commands: Sequence[Command], patience: float) -> None:
        if patience != self._patience:
            self._socket.settimeout(patience)
            self._patience = patience
        self._socket.sendall(b"".join(map(_pack, commands)))

    def read(self) -> Any:
        while (reply := self._reader.gets()) is _NOT_YET:
            if not (data := self._socket.recv(65536)):
                raise ConnectionResetError("the server closed the connection")
            self._reader.feed(data)
        if type(reply) is Refusal:
            raise reply
        return reply

    def close(self) -> None:
        self._connection.disconnect()

    def disown(self) -> None:
        if self._socket.fileno() >= 0:
            disown_socket(self.fd)
