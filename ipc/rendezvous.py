"""Start-up rounds: by mail among the ranks of a node, and otherwise over the group's store."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import OutOfMemoryError
from torch.distributed import PrefixStore, Store

from flagline.ipc import store as stores
from flagline.ipc.errors import CollectiveError, name_ranks
from flagline.ipc.mail import Letter, Mail
from flagline.ipc.time_limit import TimeLimit
from flagline.ipc.wait import wait_until

# How long a failing rank stays for the others to read why: it may be the store's server.
_LINGER_SECONDS = 2.0
# A store has this long to answer even when the wait is nearly over.
_ANSWER_SECONDS = 0.5
_ERROR_CHARACTERS = 4000
_STARTING = "starting the group"


class Unavailable(Exception):
    """A member cannot do what was attempted. All members raise it, and are still in step."""


class Rendezvous:
    """Numbered rounds in which every member gives one JSON value and gets everyone's.

    Values are never pickled: whoever can reach the store must not be able to run code here.
    """

    def __init__(self, store: Store, rank: int, members: Sequence[int], timeout: float):
        self.store = store
        self.rank = rank
        self.members = list(members)
        self.limit = TimeLimit(timeout)
        self.gone: Callable[[], list[int]] = list  # members known to have left
        self.check: Callable[[], None] = lambda: None  # raises once waiting is pointless
        self.name = ""  # with which its keys start in the mail
        self.mail: Mail | None = None
        self.neighbours: Sequence[int] = ()  # the ranks that the mail reaches, and this one
        self._round = 0

    @classmethod
    def fresh(cls, store: Store, rank: int, size: int, timeout: float) -> Rendezvous:
        """A rendezvous whose keys are new. Making it is collective.

        A launcher's store outlives its groups and restarts, with whatever they left half done. So
        rank 0 picks a random prefix, and gives it under a random name that each rank asks for.
        """
        lobby, name = PrefixStore("flagline", store), secrets.token_hex(8)
        if rank != 0:
            name = _ask_for_prefix(lobby, rank, name, timeout)
        rendezvous = cls(PrefixStore(name, lobby), rank, range(size), timeout)
        missing, used = set(range(1, size)), {f"asks/{other}" for other in range(1, size)}

        def answer() -> None:
            for other in sorted(missing):
                if rendezvous.store.check([f"1/{other}"]):
                    missing.remove(other)
                elif lobby.check([f"asks/{other}"]):
                    key = f"answers/{lobby.get(f'asks/{other}').decode()}"
                    if key not in used:
                        used.add(key)
                        lobby.set(key, name)

        def clear_lobby() -> None:
            if rank == 0:
                stores.ask(lambda: [lobby.delete_key(key) for key in used], timeout)

        idle, deadline = rendezvous.check, time.monotonic() + timeout
        if rank == 0:
            rendezvous.check = lambda: stores.ask(answer, _left_until(deadline))
        rendezvous.gather(_STARTING, lambda: None)
        rendezvous.check = idle
        rendezvous.gather(_STARTING, clear_lobby)  # before any rank can ask for its next group
        return rendezvous

    def branch(self, name: str, members: Sequence[int] | None = None) -> Rendezvous:
        """A rendezvous with rounds of its own, among these members or the same ones."""
        store = PrefixStore(name, self.store)
        branch = Rendezvous(store, self.rank, members or self.members, self.timeout)
        branch.gone, branch.check, branch.limit = self.gone, self.check, self.limit
        branch.name = f"{self.name}{name}/"
        branch.mail, branch.neighbours = self.mail, self.neighbours
        return branch

    @property
    def node_mail(self) -> Mail | None:
        """The mail, if it reaches every member."""
        return self.mail if set(self.members) <= set(self.neighbours) else None

    def close(self) -> None:
        """It ends the branches' mail too."""
        if self.mail:
            self.mail.close()

    @property
    def timeout(self) -> float:
        return self.limit.current()

    @property
    def index(self) -> int:
        """This rank's place among the members."""
        return self.members.index(self.rank)

    def gather(self, doing: str, produce: Callable[[], Any]) -> list[Any]:
        """Every member's `produce()`, in order. If it raises on one, this raises on all."""
        self._round += 1
        own_error: Exception | None = None
        try:
            entry = {"value": produce()}
        except Exception as error:
            own_error = error
            entry = {"error": f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]}
        try:
            entries = self._swap(doing, entry)
        except CollectiveError:
            if own_error is None:
                raise
            entries = {self.rank: entry}
        failures = [f"rank {r}: {e['error']}" for r, e in sorted(entries.items()) if "error" in e]
        if not failures:
            return [entries[rank]["value"] for rank in self.members]
        if len(entries) == len(self.members):
            self.linger("read")
        if isinstance(own_error, ValueError | TypeError):
            raise own_error
        raise CollectiveError(f"failed while {doing}: {'; '.join(failures)}") from own_error

    def give(self, descriptor: int) -> None:
        """Inside a round's `produce`: send the other members a copy, to take in the next round."""
        assert self.node_mail is not None
        self.node_mail.post(
            f"{self.name}{self._round}/file", self.members, Letter(None, descriptor)
        )

    def take(self, rank: int) -> int:
        """Inside a round's `produce`: what that rank gave in the round before. Close it."""
        assert self.node_mail is not None
        letter = self.node_mail.take(f"{self.name}{self._round - 1}/file", rank)
        if letter is None or letter.descriptor is None:
            raise CollectiveError("the group was closed")
        return letter.descriptor

    def attempt(self, doing: str, produce: Callable[[], Any]) -> list[Any]:
        """Like `gather`, for work that has another way: a refusal raises Unavailable on all.

        A lost member or a lack of memory would end any other way too, and fails as in `gather`.
        """

        def outcome() -> dict[str, Any]:
            try:
                return {"result": produce()}
            except (CollectiveError, OutOfMemoryError):
                raise
            except (OSError, RuntimeError) as error:
                return {"refusal": str(error)}

        outcomes = self.gather(doing, outcome)
        for rank, entry in zip(self.members, outcomes, strict=True):
            if "refusal" in entry:
                raise Unavailable(f"rank {rank} failed while {doing}: {entry['refusal']}")
        return [entry["result"] for entry in outcomes]

    def require_equal(self, settings: Sequence[Mapping[str, Any]], whose: str = "") -> None:
        """Raise on all members unless their settings, from the last round, are the same."""
        for rank, theirs in zip(self.members, settings, strict=True):
            for name, value in settings[0].items():
                if theirs.get(name) != value:
                    raise self.fail(
                        f"{whose}{name} must be the same on all ranks, but is {value} on "
                        f"rank {self.members[0]} and {theirs.get(name)} on rank {rank}"
                    )

    def fail(self, reason: str) -> CollectiveError:
        """The error for a fault that every member has just found in the last round's values."""
        self.linger("read")
        return CollectiveError(reason)

    def post(self, key: str, value: Any, seconds: float) -> None:
        if mail := self.node_mail:
            mail.post(self.name + key, self.members, Letter(value))
        else:
            stores.post(self.store, key, self.rank, value, seconds)

    def collect(
        self,
        key: str,
        values: dict[int, Any],
        seconds: float,
        enough: Callable[[list[int], list[int]], bool],
    ) -> None:
        """Add the members' posts to `values`, until the time is up or `enough(missing, gone)`."""
        deadline, mail = time.monotonic() + seconds, self.node_mail

        def missing() -> list[int]:
            return [rank for rank in self.members if rank not in values]

        def settled() -> bool:
            gone = self.gone()  # read first: a member may post and then leave
            if mail:
                letters = {rank: mail.take(self.name + key, rank) for rank in missing()}
                values.update({rank: each.value for rank, each in letters.items() if each})
            else:
                values.update(stores.read(self.store, key, missing(), _left_until(deadline)))
            if not missing() or enough(missing(), gone):
                return True
            self.check()
            return False

        wait_until(settled, seconds)

    def linger(self, point: str) -> None:
        """After a failure, wait briefly for the members that are still there to get this far."""
        key = f"{self._round}/{point}"
        with contextlib.suppress(CollectiveError):
            self.post(key, None, _ANSWER_SECONDS)
            self.collect(key, {self.rank: None}, _LINGER_SECONDS, _one_has_left)

    def _swap(self, doing: str, entry: dict[str, Any]) -> dict[int, Any]:
        key, entries, timeout = str(self._round), {self.rank: entry}, self.timeout
        try:
            self.post(key, entry, timeout)
            self.collect(key, entries, timeout, _one_has_left)
        except CollectiveError as error:
            # The store's server may have left because it gave up on the same ranks.
            late = [rank for rank in self.members if rank not in entries]
            is_news = isinstance(error, stores.StoreLost) and len(entries) > 1 and late
            waiting = f", waiting for {name_ranks(late)}" if is_news else ""
            context = "" if doing in str(error) else f"failed while {doing}{waiting}: "
            raise CollectiveError(f"{context}{error}") from None
        missing = [rank for rank in self.members if rank not in entries]
        if not missing and not self.node_mail:
            stores.release(self.store, key, self.members)
        if not missing or any("error" in each for each in entries.values()):
            return entries
        if left := [rank for rank in self.gone() if rank in missing]:
            reason = f"{name_ranks(left)} exited or closed the group before {doing}"
        else:
            reason = (
                f"timed out after {timeout:g} s waiting for {name_ranks(missing)} while {doing}"
            )
        # A member that did hear from them all is in the next round, and must not blame this one.
        with contextlib.suppress(CollectiveError):
            self.post(str(self._round + 1), {"error": reason}, _ANSWER_SECONDS)
        raise CollectiveError(reason)


def _one_has_left(missing: list[int], gone: list[int]) -> bool:
    return not set(missing).isdisjoint(gone)


def _left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), _ANSWER_SECONDS)


def _ask_for_prefix(lobby: Store, rank: int, name: str, timeout: float) -> str:
    deadline, key = time.monotonic() + timeout, f"answers/{name}"

    def ask(request: Callable[[], Any]) -> Any:
        return stores.ask(request, _left_until(deadline))

    try:
        ask(lambda: lobby.set(f"asks/{rank}", name))
        if not wait_until(lambda: ask(lambda: lobby.check([key])), timeout):
            raise CollectiveError(f"timed out after {timeout:g} s waiting for rank 0")
        return str(ask(lambda: lobby.get(key)).decode())
    except CollectiveError as error:
        raise CollectiveError(f"failed while {_STARTING}: {error}") from None
