"""A claim: one caller's request for one name, from asking until release.

The core makes claims and passes them to a backend, which reports back by calling
``grant()``, ``confirm()`` and ``lose()``. A claim's *note* is its description as
bytes, which the backend stores so that other processes can list it.
"""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Hashable, Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, Generic, Protocol
from weakref import ref

from django_distlock.records import LockRecord
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import ENCODING, to_text
from django_distlock.utils.process import identity, notice_fork
from django_distlock.utils.waiting import Pause, Wakeup

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from django_distlock.db.transactions import Transaction

    State = TypeVar("State", default=Any)
else:
    from typing import TypeVar

    State = TypeVar("State")

FORGOTTEN = "the store no longer has it"
EXPIRED = "a whole lease passed without renewal"
#: In a note, stands for the length of a wait that has not ended.
QUEUED = -1


class Stage(enum.Enum):
    """Where a claim is, as its caller sees it. Only the core moves it on."""

    #: The caller is still inside ``acquire()``, perhaps for another of its names.
    ACQUIRING = enum.auto()
    #: The caller has the lock.
    HELD = enum.auto()
    #: The caller has let go or given up, and the store is being told.
    CLOSED = enum.auto()


@dataclass(slots=True)
class Caller:
    """Who asked, and when. The claims of one call share it."""

    #: The thread or task that may re-enter the lock. A handle has none.
    owner: object
    #: The ``id()`` of the thread or task that asked, for finding deadlocks.
    asker: int
    site: str
    label: str
    #: When it asked: by ``monotonic()``, and in nanoseconds since 1970.
    asked: float
    since: int
    #: The caller's context variables, for callbacks on other threads.
    context: Context
    #: Seconds after which renewal stops.
    max_hold: float
    loop: Hashable = None
    transaction: Transaction | None = None
    #: The alias of a SQLite database whose one write lock the caller has.
    write_lock: str = ""


class Claim(Generic[State]):
    """What the core asks of a backend, and where the backend reports back."""

    #: What ``pause()`` waits for. Most claims never wait, so the core gives a claim
    #: one of its own just before ``wait()``.
    wakeup = Wakeup()
    #: Seconds from asking until the store's grant, or ``None`` while it is queued.
    #: The core sets it. Its note changes with it, and should then be stored again.
    wait_time: float | None = 0

    def __init__(
        self,
        name: str,
        shared: bool,
        limit: int,
        deadline: float,
        caller: Caller,
        template: str = "",
    ) -> None:
        # A count would repeat in the copies of a memory snapshot. The stores have room
        # for 40 characters, and listings take what is before the dash for the process.
        self._process = identity()
        self.id = f"{self._process.token}-{os.urandom(8).hex()}"
        self.name = name
        self.shared = shared
        self.limit = limit
        self.deadline = deadline
        self.caller = caller
        self.template = template or name
        #: The backend's own data. ``None`` means that the store knows nothing of
        #: this claim, so set it *before* sending anything that could leave a trace.
        self.state: State | None = None
        #: Whether the store has given it the lock.
        self.granted = False
        #: Why the claim is no longer good, once the store or the core has said so.
        self.loss: str | None = None
        #: When, by ``monotonic()``, the store last vouched for it.
        self.confirmed = math.inf
        #: When, by ``monotonic()``, its lease ends.
        self.expires = math.inf

        # The rest is the core's own.
        self.stage = Stage.ACQUIRING
        # When, by monotonic(), the caller got the lock.
        self.acquired = math.inf
        self.token: int | None = None
        # The acquisitions that rely on it: more than one after re-entry. They are
        # weak, so that the claim can be freed when a handle is dropped.
        self.users: list[ref[Any]] = []

    def confirm(self, sent: float, lease: float) -> None:
        """Note that a request sent at ``sent`` bought ``lease`` seconds."""
        if not self.lost:
            self.confirmed = sent
            self.expires = sent + lease

    def grant(self, sent: float, lease: float) -> None:
        """Note that the lock is the claim's, for a lease counted from ``sent``."""
        self.confirmed = sent
        self.expires = sent + lease
        self.granted = True

    def lose(self, reason: str = FORGOTTEN) -> None:
        """Note that the store no longer has the claim."""
        if not self.closed:
            self.loss = self.loss or reason
            if not self.granted:
                self.wake()

    @property
    def closed(self) -> bool:
        """Whether it is being released, when only ``release()`` can judge it."""
        return self.stage is Stage.CLOSED

    @property
    def lost(self) -> bool:
        """Whether it was reported lost, or its lease has run out."""
        notice_fork()  # A child has none of its parent's claims.
        if self.loss is not None:
            return True
        return monotonic() > self.expires and self.granted and not self.closed

    @property
    def waiting(self) -> bool:
        """Whether a backend's ``wait()`` should go on."""
        return not self.granted and self.loss is None and self.remaining() > 0

    @property
    def waited(self) -> bool:
        """Whether the store has granted it, and the caller had to wait for that."""
        return self.granted and bool(self.wait_time)

    @property
    def loop(self) -> Hashable:
        """Equal for claims that wait on one event loop; ``None`` on a thread."""
        return self.caller.loop

    @property
    def transaction(self) -> Transaction | None:
        """A transaction of the caller's that outlasts the claim, and may hold it."""
        return self.caller.transaction

    def remaining(self) -> float:
        """Return the seconds until the caller's timeout."""
        return self.deadline - monotonic()

    def wake(self) -> None:
        """End the claim's ``pause()``, from any thread."""
        self.wakeup.set()

    def pause(self, seconds: float = math.inf, fds: Sequence[int] = ()) -> Pause:
        """Wait for ``wake()``, or else some sockets, but never past the deadline."""
        return Pause(fds or self.wakeup, min(seconds, self.remaining()))

    def note(self) -> bytes:
        """Describe the claim for listings. ``read_note()`` is the inverse."""
        caller = self.caller
        process = self._process
        asker: object = caller.asker
        if caller.write_lock or self.wait_time != 0:
            # Stored notes have a fixed number of fields, so these three share one.
            wait = QUEUED if self.wait_time is None else round(self.wait_time * 1e9)
            asker = f"{asker} {wait} {caller.write_lock}"
        return (
            f"{self.id}\0{0 if self.shared else self.limit}\0{caller.since}"
            f"\0{process.pid}\0{process.host}\0{asker}\0{caller.site}"
            f"\0{len(caller.label)}\0{caller.label}{self.name}"
        ).encode(*ENCODING)


def read_note(
    note: bytes,
    backend: str,
    *,
    held: bool,
    session: int | None = None,
    held_since: datetime | None = None,
) -> LockRecord:
    """Turn a note into a record. Pass ``held_since`` if the store knows it."""
    id_, limit, since, pid, host, asker, site, cut, text = to_text(note).split("\0", 8)
    wait = "0"
    write_lock = ""
    if " " in asker:
        asker, wait, write_lock = asker.split(" ", 2)
    if held and held_since is None:
        if int(wait) == QUEUED:
            # It has only just been handed the lock, and has yet to say when.
            held_since = datetime.now(timezone.utc)
        else:
            held_since = _moment(int(since) + int(wait))
    return LockRecord(
        backend=backend,
        name=text[int(cut) :],
        state="held" if held else "waiting",
        shared=limit == "0",
        limit=int(limit) or 1,
        host=host,
        pid=int(pid),
        label=text[: int(cut)],
        site=site,
        since=_moment(int(since)),
        held_since=held_since if held else None,
        id=id_,
        owner=f"{id_.partition('-')[0]}-{asker}",
        session=session,
        write_lock=write_lock,
    )


def _moment(nanoseconds: int) -> datetime:
    return datetime.fromtimestamp(nanoseconds / 1e9, timezone.utc)


class HasMode(Protocol):
    @property
    def shared(self) -> bool: ...
    @property
    def limit(self) -> int: ...


def count_granted(queue: Iterable[HasMode]) -> int:
    """Return how many claims at the front of a name's queue hold the lock.

    Readers go with readers, and anyone else goes in while fewer than their own
    limit are ahead. Nobody passes a claim that has to wait.
    """
    granted = 0
    readers = False
    for claim in queue:
        fits = claim.shared == readers and (readers or granted < claim.limit)
        if granted and not fits:
            break
        granted += 1
        readers = claim.shared
    return granted
