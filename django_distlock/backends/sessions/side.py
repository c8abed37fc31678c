"""A session on a side connection."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress

from django_distlock.backends.claims import Claim
from django_distlock.backends.sessions.session import Session
from django_distlock.db.links.base import SocketLink
from django_distlock.exceptions import BackendUnavailable
from django_distlock.waiting import Pause, wait_for_socket

#: Seconds that the server may be late in reporting the end of a wait.
GRACE = 1.0


class SideSession(Session):
    #: Whether it has answered before, and so may have gone stale since.
    used = False
    #: The waiter that has it to itself.
    seated: Claim | None = None

    def __init__(
        self, link: SocketLink, lease: float, cancel: Callable[[int], object]
    ) -> None:
        super().__init__()
        self.link = link
        self.lease = lease
        self._cancel = cancel

    @abstractmethod
    def start_wait(self, key: int, claim: Claim) -> None:
        """Send the statement that waits, for at most ``claim.remaining()``."""

    @abstractmethod
    def finish_wait(self, key: int) -> bool:
        """Read that statement's answer."""

    @abstractmethod
    def drop_all(self) -> None:
        """Free whatever a wait that was cut short may have been granted."""

    def block(self, key: int, claim: Claim) -> Generator[Pause, None, bool]:
        self.start_wait(key, claim)
        fd = self.link.fd
        try:
            while not wait_for_socket(fd, 0):
                if claim.remaining() < -GRACE:
                    raise TimeoutError("no answer in time")
                yield Pause(fd, claim.remaining() + GRACE)
        except GeneratorExit:
            self._leave_queue(key)
            raise
        return self.finish_wait(key)

    def _leave_queue(self, key: int) -> None:
        # Hanging up would do as well, but only once the server has noticed.
        with suppress(OSError, BackendUnavailable):
            # A cancel is lost if it overtakes the statement, so it may take a few.
            for _ in range(10):
                if wait_for_socket(self.link.fd, 0.02):
                    self.finish_wait(key)
                    self.drop_all()
                    return
                self._cancel(self.server_id)

    def end(self) -> None:
        super().end()
        self.link.close()
