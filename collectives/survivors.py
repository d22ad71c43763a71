"""How the ranks that are left of a group agree on who they are.

Each announces itself, and waits for the others to do so or to be gone. Views may differ, as a rank
can die at any moment, so the first rank to finish decides for all. On one node nothing that follows
the decision can fail: a member that dies afterwards fails the new group's first call instead.

A rank that a decision has left out can never shrink the group. It would find all the others gone,
and go on as a second group.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, Store

from flagline.collectives.intranode.board import Board
from flagline.ipc import store as stores
from flagline.ipc.errors import CollectiveError, name_ranks
from flagline.ipc.host_memory import Segment
from flagline.ipc.mail import Letter
from flagline.ipc.rendezvous import Rendezvous
from flagline.kernels.collectives.protocol.call import MAX_RANKS
from flagline.kernels.runtime.checks import check_integer

log = logging.getLogger("flagline")

Exclude = list[int] | None


class Node(NamedTuple):
    ranks: list[int]  # in the old group
    rendezvous: Rendezvous
    board: Board


class _View(NamedTuple):
    """The ranks that one rank heard from."""

    present: list[int]
    objection: str  # why they cannot be a group, or empty


def parse_exclude(exclude: Any, rank: int, size: int) -> Exclude:
    if exclude is None:
        return None
    if isinstance(exclude, str) or not isinstance(exclude, Iterable):
        raise TypeError(f"exclude={exclude!r} must be a list of the group's ranks, or None")
    ranks = sorted({check_integer("a rank in exclude", each, 0, size - 1) for each in exclude})
    if rank in ranks:
        raise ValueError(f"exclude={ranks} has this rank, {rank}; only the others call shrink()")
    return ranks


def on_one_node(parent: Rendezvous, board: Board, attempt: int, exclude: Exclude) -> Node:
    """It needs no store. Each rank offers a new board, and the decider's is taken."""
    meeting, me, mail = _meeting(parent, attempt, board.gone), parent.rank, parent.mail
    assert mail is not None
    key = f"{meeting.name}board"
    with contextlib.ExitStack() as unused:
        offer = Board.new_segment()
        unused.callback(offer.close)
        mail.post(key, parent.members, Letter(None, offer.descriptor))
        view = _gather_view(meeting, exclude)
        proposal = me << MAX_RANKS | sum(1 << rank for rank in view.present)
        if (decision := board.decide(attempt, 0 if view.objection else proposal)) == 0:
            raise _refusal(view)
        decider, mask = divmod(decision or 0, 1 << MAX_RANKS)
        ranks = [rank for rank in parent.members if mask >> rank & 1]
        _accept(meeting, ranks, exclude)
        if decider == me:
            descriptor = os.dup(offer.descriptor)
        else:
            letter = mail.take(key, decider)  # it was posted before the decision
            assert letter is not None and letter.descriptor is not None
            descriptor = letter.descriptor
    # Only now: closing any descriptor of a file drops the process's locks on it.
    segment, place = Segment(descriptor), ranks.index(me)
    with contextlib.ExitStack() as undo:
        undo.callback(segment.close)
        new_board = Board(segment, list(range(len(ranks))), place)
        # A rank that is not yet on the new board would count as gone from it.
        meeting.post("moved", None, meeting.timeout)
        meeting.collect("moved", {me: None}, meeting.timeout, _all_gone(ranks))
        undo.pop_all()
    rendezvous = Rendezvous(_store_of(meeting), place, range(len(ranks)), parent.limit.seconds)
    rendezvous.name, rendezvous.neighbours = f"{meeting.name}group/", rendezvous.members
    rendezvous.mail = mail.hand_over(ranks, rendezvous.name)
    return Node(ranks, rendezvous, new_board)


def across_nodes(
    parent: Rendezvous, gone: Callable[[], list[int]], attempt: int, exclude: Exclude
) -> tuple[list[int], Store]:
    """The ranks, and a store for their group. Only the store connects all the hosts."""
    meeting = _meeting(parent, attempt, gone)
    for earlier in range(1, attempt):  # which this rank may have left before it was decided
        if ranks := _decide_in_store(_meeting(parent, earlier, gone), []):
            _require_place(meeting, ranks)
    view = _gather_view(meeting, exclude)
    if not (ranks := _decide_in_store(meeting, [] if view.objection else view.present)):
        raise _refusal(view)
    _accept(meeting, ranks, exclude)
    return ranks, _store_of(meeting)


def _decide_in_store(meeting: Rendezvous, ranks: list[int]) -> list[int]:
    """The first list that any rank proposed. An empty one gives the attempt up."""
    store, proposal = meeting.store, json.dumps(ranks)
    decision = stores.ask(lambda: store.compare_set("ranks", "", proposal), meeting.timeout)
    return list(json.loads(decision))


def _meeting(parent: Rendezvous, attempt: int, gone: Callable[[], list[int]]) -> Rendezvous:
    meeting = parent.branch(f"shrink/{attempt}")
    meeting.gone, meeting.check = gone, lambda: None  # the group's failure ends none of its waits
    return meeting


def _store_of(meeting: Rendezvous) -> Store:
    return PrefixStore("group", meeting.store)


def _all_gone(awaited: list[int]) -> Callable[[list[int], list[int]], bool]:
    return lambda missing, gone: set(missing) & set(awaited) <= set(gone)


def _gather_view(meeting: Rendezvous, exclude: Exclude) -> _View:
    awaited = [rank for rank in meeting.members if rank not in (exclude or ())]
    excludes = {meeting.rank: exclude}
    meeting.post("here", exclude, meeting.timeout)
    meeting.collect("here", excludes, meeting.timeout, _all_gone(awaited))
    present = [rank for rank in awaited if rank in excludes]
    for rank in present:
        if excludes[rank] != exclude:
            return _View(
                present,
                f"shrink() must get the same exclude on all ranks, but got {exclude} on "
                f"rank {meeting.rank} and {excludes[rank]} on rank {rank}",
            )
    lost = [rank for rank in awaited if rank not in present]
    if lost and exclude is not None:
        return _View(
            present,
            f"{name_ranks(lost)} exited, or did not call shrink() within {meeting.timeout:g} s; "
            "call it again with that in exclude too, or with None",
        )
    return _View(present, "")


def _require_place(meeting: Rendezvous, ranks: list[int]) -> None:
    if meeting.rank not in ranks:
        raise CollectiveError(f"rank {meeting.rank} called shrink() after the others had gone on")


def _refusal(view: _View) -> CollectiveError:
    """For an attempt that made no group."""
    return CollectiveError(
        view.objection
        or "another rank gave this shrink() up, as a rank was late or had another exclude; "
        "call it again"
    )


def _accept(meeting: Rendezvous, ranks: list[int], exclude: Exclude) -> None:
    _require_place(meeting, ranks)
    lost = [rank for rank in meeting.members if rank not in (*ranks, *(exclude or ()))]
    if lost and meeting.rank == ranks[0]:
        log.warning("shrink() drops %s, which exited or did not come in time", name_ranks(lost))
