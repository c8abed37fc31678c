"""Locks on a majority of independent Redis servers.

The script and the connections are those of ``backends.redis``. ``quorum.py`` sends
each command to all servers, and this module counts their answers as votes.

Each server keeps a queue of its own, and a claim holds its lock while a majority
of them say so. A waiter takes one ticket for all the queues. Whoever has some votes
but too few gives them back and keeps its ticket, so the earliest collects them all.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from django.core.checks import CheckMessage

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim
from django_distlock.backends.redis import script
from django_distlock.backends.redis.connection import POOL_SIZE
from django_distlock.backends.redis.script import GONE, HELD, Command, count_up, run
from django_distlock.backends.redis.settings import check_settings, endpoint_for
from django_distlock.backends.redis.subscriptions import Subscriptions
from django_distlock.backends.redlock import quorum
from django_distlock.backends.redlock.quorum import Replies, Requests, Voter
from django_distlock.conf import BackendConfig, split_location
from django_distlock.records import LockRecord
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.pool import Pool
from django_distlock.utils.waiting import Pause, backoff

#: The share of a lease that is not relied on, as clocks run at different rates.
DRIFT = 0.01
#: Ahead of every waiter's ticket.
FRONT = 0
#: How often a semaphore's waiter keeps its votes though it finds no room.
MAX_CROWDED = 2

_ballot_numbers = itertools.count()
#: The module's own generator would give all of uWSGI's workers the same numbers.
_jitter = random.SystemRandom()


class Ballot:
    """One try of a claim for a majority, under an id of its own.

    A claim that gives its votes back goes on with a new ballot, so that a release
    which a slow server runs late cannot undo a vote that was counted since.
    """

    def __init__(self, claim: Claim[Ballot], key: bytes, earlier: Ballot | None):
        self.key = key
        #: The ballot before, until this one is known to have replaced it.
        self.earlier = earlier
        self.id = f"{claim.id}.{next(_ballot_numbers):x}"
        self.note = self.id.encode() + claim.note()[len(claim.id) :]
        self.created = monotonic()


Claims = Sequence[Claim[Ballot]]


def _ballot(claim: Claim[Ballot]) -> Ballot:
    assert claim.state, "take() comes before all else"
    return claim.state


def _releases(ballots: list[Ballot]) -> list[Command]:
    return [script.release(ballot.key, ballot.id) for ballot in ballots]


def _claim_id(note: bytes) -> str:
    """Return the id in a note, without what tells one ballot from another."""
    return note.partition(b".")[0].decode()


def _notes_in(listing: Any) -> list[bytes]:
    holders, waiters = listing
    return [*(note for note, _ in holders), *waiters]


def _read_voters(config: BackendConfig) -> list[Voter]:
    locations = split_location(config.location)
    if len(locations) < 3:
        raise config.error(
            "LOCATION must list the URLs of three or five independent Redis"
            " servers. For one server, use RedisBackend."
        )
    voters: dict[object, Voter] = {}
    for location in locations:
        voter = Voter(endpoint_for(config, location, config.options), config.lease)
        if twin := voters.get(voter.endpoint.server):
            raise quorum.same_server(config, twin, voter)
        voters[voter.endpoint.server] = voter
    return list(voters.values())


class RedlockBackend(BaseBackend[Ballot]):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.voters = _read_voters(config)
        self.majority = len(self.voters) // 2 + 1
        self.location = ", ".join(map(str, self.voters))
        self.validity = self.lease * (1 - DRIFT)
        self.commands = script.Commands(self.prefix, self.lease)
        self._pool = Pool(lambda io_timeout: quorum.ConnectionSet(config), POOL_SIZE)
        self._subscriptions = Subscriptions(self.commands.root)

    def _ask(self, commands: Sequence[Command], io_timeout: float) -> Replies:
        return self._ask_each(dict.fromkeys(self.voters, commands), io_timeout)

    def _ask_each(self, requests: Requests, io_timeout: float) -> Replies:
        """Return the replies of a majority or more, or raise."""
        try:
            replies = self._pool.use(quorum.ConnectionSet.ask, requests, io_timeout)
        except OSError as error:
            raise self.unavailable(error) from error
        if len(replies) < self.majority:
            silent = [voter for voter in self.voters if voter not in replies]
            faults = "; ".join(f"{v}: {v.fault or 'no answer'}" for v in silent)
            raise self.unavailable(
                f"{len(replies)} of {len(self.voters)} servers answered, and"
                f" {self.majority} must ({faults})"
            )
        return replies

    def _possible(self, votes: int, answers: int) -> bool:
        """Return whether the silent servers could make these votes a majority."""
        return votes + len(self.voters) - answers >= self.majority

    def _answers(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Return, for each command, the answers of the servers that gave one."""
        return list(zip(*self._ask(commands, io_timeout).values(), strict=True))

    def _healthy(self) -> list[Voter]:
        return [voter for voter in self.voters if not voter.fault]

    def take(self, claims: Claims) -> None:
        commands = []
        for claim in claims:
            new = Ballot(claim, self.commands.key(claim.name), earlier=None)
            claim.state = new
            commands.append(self.commands.take(claim, new.key, new.id, new.note))
        sent = monotonic()
        won = 0
        for answers in self._answers(commands, self.io_timeout_for(claims[0])):
            note = _ballot(claims[won]).note
            votes = sum(script.is_grant(answer, note) for answer in answers)
            if votes < self.majority:
                break
            won += 1
        won = self._count_with_room(claims[:won])
        for claim in claims[:won]:
            claim.grant(sent, self.validity)
        if surplus := claims[won + 1 :]:
            self.release(surplus)
            for claim in surplus:
                claim.state = None

    def _count_with_room(self, claims: Claims) -> int:
        """Return how many claims, each with a majority, may go in before one may not.

        Three servers that each admit two have votes for three holders. So a
        semaphore reads back who else may have a majority: of any that get theirs
        at the same time, the last sees all the others.
        """
        if not claims or claims[0].limit == 1:
            return len(claims)
        commands = [run(_ballot(claim).key, b"list", b"holders") for claim in claims]
        listings = self._answers(commands, self.io_timeout_for(claims[0]))
        for index, (claim, queues) in enumerate(zip(claims, listings, strict=True)):
            holders, _ = self._merge(queues)
            others = {_claim_id(note) for note in holders} - {claim.id}
            if len(others) >= claim.limit:
                return index
        return len(claims)

    def wait(self, claim: Claim[Ballot]) -> Iterator[Pause]:
        highest_ticket = run(_ballot(claim).key, b"ticket", b"")
        (tickets,) = self._answers([highest_ticket], self.io_timeout_for(claim))
        ticket = max(tickets) + 1
        started = monotonic()
        crowded = 0
        votes = 1  # take() may have got some.
        gaps = backoff(0.002, min(0.1, self.lease / 4))
        subscription = self._subscriptions.join(claim, None)
        try:
            while claim.waiting:
                subscription.prepare(claim, self._healthy(), 2 * quorum.CONNECT_TIME)
                if votes:  # A new ballot gives them back.
                    old = _ballot(claim)
                    claim.state = Ballot(claim, old.key, earlier=old)
                sent = monotonic()
                waited = sent - started
                answers = self._queue(claim, subscription.channel, waited, ticket)
                votes = answers.count(HELD)
                gap = min(-max(answers) / 1000, self.lease / 4)
                if votes:  # No server says when an earlier ticket needs them.
                    gap = next(gaps)
                if votes >= self.majority:
                    if self._count_with_room([claim]):
                        claim.grant(sent, self.validity)
                        return
                    crowded += 1
                    if crowded > MAX_CROWDED:
                        # Waiters that reach different servers can count each other
                        # as holders for ever, unless some step out for a moment.
                        self.release([claim])
                        gap *= _jitter.uniform(0.5, 1.5)
                # One server's grant is only a reason to count the votes again.
                yield from subscription.wait(claim, gap)
        finally:
            self._subscriptions.leave(claim, subscription)

    def _queue(
        self, claim: Claim[Ballot], channel: bytes, waited: float, ticket: int
    ) -> list[int]:
        """Join or stay in every queue, in the place of any earlier ballot."""
        ballot = _ballot(claim)
        io_timeout = self.io_timeout_for(claim)
        arguments = ballot.key, ballot.id, ballot.note, channel, waited, ticket
        if earlier := ballot.earlier:
            replace_earlier = self.commands.queue(*arguments, earlier.id)
            replies = self._end([earlier], [replace_earlier], io_timeout)
            ballot.earlier = None
        else:
            replies = self._ask([self.commands.queue(*arguments)], io_timeout)
        return [answer for (answer,) in replies.values()]

    def renew(self, claims: Claims) -> None:
        # A waiter renews itself, each time that it asks.
        for batch in batches([claim for claim in claims if claim.granted]):
            commands = [self.commands.renew(b.key, b.id) for b in map(_ballot, batch)]
            sent = monotonic()
            replies = self._ask(commands, self.io_timeout)
            for claim, *answers in zip(batch, *replies.values(), strict=True):
                votes = answers.count(HELD)
                if votes >= self.majority:
                    claim.confirm(sent, self.validity)
                elif not self._possible(votes, len(answers)):
                    claim.lose()
            self._ask_for_missing_votes(batch, replies)

    def _ask_for_missing_votes(self, claims: Claims, replies: Replies) -> None:
        """With every vote, a holder outlives the failure of one more server."""
        commands = {voter: [script.PING] for voter in self.voters}
        asking = set()
        for voter, answers in replies.items():
            for claim, answer in zip(claims, answers, strict=True):
                if answer != HELD and not (claim.lost or claim.closed):
                    b = _ballot(claim)
                    queue = self.commands.queue(b.key, b.id, b.note, b"", 0, FRONT)
                    commands[voter].append(queue)
                    asking.add(claim)
        if asking:
            self._ask_each(commands, self.io_timeout)
            if released_meanwhile := [claim for claim in asking if claim.closed]:
                self.release(released_meanwhile)

    def release(self, claims: Claims) -> Claims:
        ballots = [_ballot(claim) for claim in claims]
        ballots += [ballot.earlier for ballot in ballots if ballot.earlier]
        replies = self._end(ballots, _releases(ballots), self.io_timeout)
        return [
            claim
            for claim, *found in zip(claims, *replies.values(), strict=False)
            if GONE in found and not self._possible(sum(found), len(found))
        ]

    def _end(
        self, ballots: list[Ballot], commands: Sequence[Command], io_timeout: float
    ) -> Replies:
        """Send commands that end ballots, and note which servers may miss that.

        The core repeats only a release that fails, and one that a majority
        confirms must not.
        """
        replies: Replies = {}
        try:
            replies = self._ask(commands, io_timeout)
        finally:
            created = min(ballot.created for ballot in ballots)
            for voter in self.voters:
                # A request that it left unanswered may still arrive, after this one.
                doubt = voter.last_missed if voter in replies else voter.last_sent
                if doubt >= created:
                    voter.missed.add(_releases(ballots))
        return replies

    def token(self, claim: Claim[Ballot]) -> int | None:
        ballot = _ballot(claim)
        counter = self.commands.counter()
        holds = run(ballot.key, b"holds", ballot.id)
        for _ in range(2):
            token: int = max(self._answers([count_up(counter)], self.io_timeout)[0])
            # Once a majority has counted this far, every later majority knows.
            commands = [count_up(counter, at_least=token), holds]
            _, answers = self._answers(commands, self.io_timeout)
            votes = answers.count(HELD)
            if votes >= self.majority:
                return token
            if not self._possible(votes, len(answers)):
                return None
            self.renew([claim])
        raise self.unavailable("too few of the servers that have the lock answered")

    def records(self, name: str | None = None) -> list[LockRecord]:
        keys = self._scan() if name is None else [self.commands.key(name)]
        return [record for some in batches(keys) for record in self._list(some, b"all")]

    def holders(self, name: str) -> list[LockRecord]:
        records = self._list([self.commands.key(name)], b"holders")
        return [record for record in records if record.state == "held"]

    def _scan(self) -> list[bytes]:
        # A majority that has been read to the end has seen every claim that counts.
        cursors = dict.fromkeys(self.voters, b"0")
        finished: set[Voter] = set()
        found = set()
        while len(finished) < self.majority:
            scans = {v: [self.commands.scan(at)] for v, at in cursors.items()}
            for voter, (page,) in self._ask_each(scans, self.io_timeout).items():
                cursors[voter], keys = page
                found.update(keys)
                if cursors[voter] == b"0":
                    finished.add(voter)
        return list(found)

    def _list(self, keys: Sequence[bytes], whom: bytes) -> list[LockRecord]:
        records = []
        commands = [run(key, b"list", whom) for key in keys]
        for queues in self._answers(commands, self.io_timeout):
            holders, waiters = self._merge(queues)
            records += script.records_of(self.alias, holders.items(), waiters)
        return [replace(r, id=r.id.partition(".")[0]) for r in records]

    def _merge(self, queues: Sequence[Any]) -> tuple[dict[bytes, int], list[bytes]]:
        """Turn each server's listing of a name into one: its holders, and its waiters.

        What only a minority has is the remnant of a claim, and is left out.
        """
        notes: dict[str, bytes] = {}
        seen = Counter[str]()
        #: For each claim, when each server that votes for it began to.
        votes = defaultdict(list)
        # The longest queue comes first, and so gives the order.
        for queue in sorted(queues, key=lambda queue: -len(queue[1])):
            here = {_claim_id(note): note for note in _notes_in(queue)}
            notes |= here
            seen.update(here.keys())
            granted = {_claim_id(note): time for note, time in queue[0]}
            for id_, time in granted.items():
                votes[id_].append(time)
        holders = {}
        waiters = []
        for id_, note in notes.items():
            times = sorted(votes[id_])[: self.majority]
            if self._possible(len(times), len(queues)):
                holders[note] = times[-1]
            elif self._possible(seen[id_], len(queues)):
                waiters.append(note)
        return holders, waiters

    def force(self, record: LockRecord) -> bool:
        key = self.commands.key(record.name)
        (queues,) = self._answers([run(key, b"list", b"all")], self.io_timeout)
        notes = [note for queue in queues for note in _notes_in(queue)]
        ids = {n.partition(b"\0")[0] for n in notes if _claim_id(n) == record.id}
        if ids:
            self._ask([script.release(key, id_) for id_ in ids], self.io_timeout)
        return bool(ids)

    def ping(self) -> None:
        self._ask([script.PING], self.io_timeout)

    def check(self, *, connect: bool) -> list[CheckMessage]:
        endpoints = [voter.endpoint for voter in self.voters]
        servers = self._healthy() if connect else []
        return check_settings(self, endpoints, servers)

    def publish(self, claims: Claims) -> None:
        for voter in self.voters:
            voter.catch_up()

    def rest(self, keep: int = 1) -> None:
        self._subscriptions.close_spares()
        self._pool.close_idle(keep)
        for voter in self.voters:
            voter.close_idle()

    def close(self) -> None:
        self.rest(keep=0)

    def after_fork_in_child(self) -> None:
        self._pool.disown()
        self._subscriptions.disown()
        for voter in self.voters:
            voter.disown()
