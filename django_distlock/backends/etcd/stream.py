"""The one stream on which a process hears of deleted keys."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import Any

import grpc

from django_distlock.backends.etcd.api import WATCH
from django_distlock.backends.etcd.channels import Channel
from django_distlock.backends.etcd.operations import stored
from django_distlock.backends.ordered.watches import Watches
from django_distlock.pool import release_own


class Stream:
    over = False
    problem = "a watch was not answered in time"

    def __init__(self, name: str, channel: Channel, watches: Watches) -> None:
        self._watches = watches
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        #: Keys whose watch is yet to be confirmed. etcd answers in order.
        self._asked: deque[str] = deque()
        #: The id of each key's watch, which is ``None`` until then.
        self._ids: dict[str, int | None] = {}
        self._keys: dict[int, str] = {}
        self._changed = threading.Condition()
        self._call = WATCH.bind(channel.grpc.stream_stream)(
            iter(self._requests.get, None), metadata=channel.metadata
        )
        self._thread = threading.Thread(target=self._listen, name=name, daemon=True)
        self._thread.start()

    def watch(self, keys: list[str], seconds: float) -> bool:
        """Return whether the keys are being watched, from the present revision on.

        Starting from a past one would save a read, but etcd serves such watches
        only ten times a second, and may have compacted the revision away.
        """
        try:
            return self._watch(keys, monotonic() + seconds)
        except BaseException:
            release_own([self._changed])
            raise

    def _watch(self, keys: list[str], deadline: float) -> bool:
        with self._changed:
            for key in keys:
                if key not in self._ids:
                    self._ids[key] = None
                    self._asked.append(key)
                    create = {"key": stored(key), "filters": ["NOPUT"]}
                    self._requests.put(WATCH.request(create_request=create))
            while not self.over and any(self._ids.get(k, 0) is None for k in keys):
                if not self._changed.wait(deadline - monotonic()):
                    return False
        return not self.over

    def deleted(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._changed:
                if (watch_id := self._ids.get(key)) is not None:
                    del self._ids[key], self._keys[watch_id]
                    cancel = {"watch_id": watch_id}
                    self._requests.put(WATCH.request(cancel_request=cancel))
            self._watches.deleted(key)

    def cancel(self) -> None:
        self.over = True
        self._call.cancel()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _listen(self) -> None:
        try:
            for response in self._call:
                if response.canceled and (
                    response.created or response.compact_revision
                ):
                    self.problem = response.cancel_reason or "a watch was compacted"
                    break
                if response.created:
                    with self._changed:
                        key = self._keys[response.watch_id] = self._asked.popleft()
                        self._ids[key] = response.watch_id
                        self._changed.notify_all()
                if response.events and (gone := self._keys.get(response.watch_id)):
                    self.deleted([gone])
        except grpc.RpcError as error:
            self.problem = error.details() or self.problem
        finally:
            self.cancel()
            self._requests.put(None)
            with self._changed:
                self._changed.notify_all()
            self._watches.broken()
