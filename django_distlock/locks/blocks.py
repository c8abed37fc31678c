"""Which blocks are around the running code, and what is left of them after their end.

A thread or task with a copy of a block's context is inside the block. It can go on
after the block has ended: ``asyncio.to_thread()`` does so when its task is cancelled.
Its writes are then refused, if they could be part of the block's work.
"""

from __future__ import annotations

import threading
from contextvars import ContextVar, Token
from weakref import ref

from django_distlock.exceptions import LockLost
from django_distlock.locks.acquisition import Acquisition, current_owner
from django_distlock.locks.events import open_blocks

#: The acquisitions inside whose ``unguarded()`` the running code is.
unguarded: ContextVar[tuple[Acquisition, ...]] = ContextVar(
    "distlock_unguarded", default=()
)
#: Only its tokens matter. Each call on a thread runs in a new copy of the context, and
#: a token can be reset only in the copy that made it.
_call: ContextVar[None] = ContextVar("distlock_call")


class OpenBlock(ref[Acquisition]):
    """An entry of ``open_blocks``. It outlives the acquisition that it refers to."""

    #: Set at the block's end, to the lock's name and backend.
    ended: tuple[str, str] | None = None
    #: Whether an exception or a cancellation ended it.
    cut_short = False
    #: The thread that ran the block, unless a task did.
    owner: object = None
    #: By thread, the last call that ran SQL in the block on behalf of its owner.
    calls: dict[int, Token[None]] | None = None

    def note_call(self) -> None:
        if self.calls is None:
            self.calls = {}
        self.calls[threading.get_ident()] = _call.set(None)

    def began_this_call(self) -> bool:
        """Return whether the running call on this thread has run SQL in the block."""
        token = (self.calls or {}).get(threading.get_ident())
        if token is None:
            return False
        try:
            _call.reset(token)
        except ValueError:
            return False
        self.note_call()
        return True


def open_block(block: Acquisition) -> OpenBlock:
    entry = OpenBlock(block)
    if not block.on_event_loop:
        entry.owner = block.owner
    block.in_block = True
    if block.options.limit == 1:  # A semaphore protects no data.
        open_blocks.set((*open_blocks.get(), entry))
    return entry


def close_block(block: Acquisition, entry: OpenBlock, error: object) -> None:
    # A generator's block is in its reader's context too, and that reader goes on.
    if not isinstance(error, GeneratorExit):
        entry.ended = (block.names[0], block.options.backend)
        entry.cut_short = error is not None and block.owner is current_owner()
    block.in_block = False
    around = open_blocks.get()
    if around and around[-1] is entry:
        open_blocks.set(around[:-1])
    else:  # Generators can leave their blocks in any order.
        open_blocks.set(tuple(other for other in around if other is not entry))


def active_blocks() -> list[Acquisition]:
    """Return the blocks around the running code, outermost first."""
    blocks = []
    for entry in open_blocks.get():
        block = entry()
        if block and block.active:
            blocks.append(block)
    return blocks


def is_in_block() -> bool:
    return bool(open_blocks.get() and active_blocks())


def note_statement() -> None:
    """Remember that this call runs SQL in the blocks of another thread or task."""
    thread = threading.current_thread()
    for entry in open_blocks.get():
        block = entry()
        is_anothers = block and block.in_block and block.owner is not thread
        if is_anothers and isinstance(entry, OpenBlock):
            entry.note_call()


def left_behind() -> LockLost | None:
    """Return the error for a write, if a block has ended in the middle of this work."""
    for entry in open_blocks.get():
        if not isinstance(entry, OpenBlock) or not entry.ended:
            continue
        if entry() in unguarded.get():
            continue
        # A cancelled sync_to_async() can copy its thread's context to the caller.
        if entry.owner is threading.current_thread():
            continue
        if entry.cut_short or entry.began_this_call():
            name, backend = entry.ended
            return LockLost(
                f"Lock {name!r} was released while this work, which its block had"
                " started, was still running. Start work that is to outlive a block in"
                " an empty contextvars.Context().",
                name=name,
                backend=backend,
            )
    return None


def check_may_write(blocks: list[Acquisition]) -> None:
    """Raise ``LockLost`` unless the running code may write."""
    for block in blocks:
        if block.lost and block.active and block not in unguarded.get():
            block.check()
    if error := left_behind():
        raise error
