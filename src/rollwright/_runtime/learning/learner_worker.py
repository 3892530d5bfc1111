"""The process of one rank of a learner pool. Rank 0 hears the driver, and tells all ranks what to do next."""

import os
import queue
import sys
from contextlib import suppress

from rollwright._learner.memory import is_out_of_memory
from rollwright._learner.notes import describe
from rollwright._learner.sharded import meeting
from rollwright._learner.team import Team
from rollwright._model.chat_spec import template_notes
from rollwright._records.errors import RunError
from rollwright._runtime.learning.learner_messages import (
    OUT_OF_MEMORY,
    PEER_LOST,
    LearnerLoaded,
    LoadLearner,
    Meeting,
    Publish,
    Rest,
)
from rollwright._runtime.learning.learner_rank import Rank, Work
from rollwright._runtime.learning.model_messages import LEARNING, FinishStep, WriteCheckpoint
from rollwright._runtime.model_start import FILE_SECONDS, PASS_SECONDS, check_shared, hide_progress_bars, send_chat_spec
from rollwright._runtime.workers import board
from rollwright._runtime.workers.channel import Channel, own_host
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.process import OWN_FOLDER_VARIABLE, listen_to_driver

_LAST_WORDS_SECONDS = 10.0

Inbox = queue.SimpleQueue[object]


def serve(driver: Channel) -> None:
    try:
        _serve(driver)
    except (RuntimeError, MemoryError) as error:
        if meeting.is_lost_peer(error):
            # NCCL reports faults of its own in the same way, so the user needs its words.
            driver.send(Died(cause=f"lost the other ranks ({error})", exit_code=PEER_LOST))
            _leave(driver, PEER_LOST)
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "The learner ran out of memory for its weights. Raise its pool's `replicas`, set its `offload`, or in a "
            f"new run set `lora`. torch says: {error}"
        ) from None


def _serve(driver: Channel) -> None:
    inbox: Inbox = queue.SimpleQueue()
    board.promise(FILE_SECONDS)
    listen_to_driver(driver, inbox.put)
    team, rank = _start(driver, inbox)
    rank.learner.before_pass = lambda: board.promise(PASS_SECONDS, LEARNING)
    agenda = _Agenda(inbox, rank)
    while True:
        board.promise(PASS_SECONDS)
        order = team.broadcast(agenda.next() if team.leads else None)
        if order is None:
            continue
        learning = isinstance(order, Work | FinishStep)
        board.promise(*((PASS_SECONDS, LEARNING) if learning else (FILE_SECONDS,)))
        try:
            answer = rank.obey(order)
        except (RuntimeError, MemoryError) as error:
            if learning and is_out_of_memory(error):
                _leave(driver, OUT_OF_MEMORY)
            raise
        if team.leads and answer is not None:
            driver.send(answer)


def _start(driver: Channel, inbox: Inbox) -> tuple[Team, Rank]:
    setup = _expect(inbox)
    assert isinstance(setup, LoadLearner)
    check_shared(setup.shared)
    team = Team(setup.rank, setup.ranks)
    hide_progress_bars(keep_downloads=team.leads)
    notes = template_notes(send_chat_spec(driver, setup.settings), setup.facts.templates) if team.leads else []
    if team.size > 1:
        try:
            _meet(driver, inbox, team)
        except RuntimeError as error:  # It may be the network's fault, which no exit code would explain.
            print(f"Rank {team.rank} of the learner cannot reach the others: {error}", file=sys.stderr)
            raise
    rank = Rank(setup, team)
    if setup.takes_turns:
        rank.obey(Rest())
    if team.leads:
        driver.send(LearnerLoaded(rank.learner.micro_batch_tokens, describe(rank.learner.network, team.size) + notes))
    return team, rank


def _meet(driver: Channel, inbox: Inbox, team: Team) -> None:
    host = own_host()
    if team.leads:
        store, place = meeting.open_store(host, os.environ[OWN_FOLDER_VARIABLE])
        driver.send(Meeting(host, place))
    else:
        where = _expect(inbox)
        assert isinstance(where, Meeting)
        store = meeting.reach_store(where.host, where.place)
    meeting.join(team, store, host, FILE_SECONDS)


def _expect(inbox: Inbox) -> object:
    if isinstance(message := inbox.get(), Exception):
        raise message
    return message


def _leave(driver: Channel, code: int) -> None:
    """The driver starts all ranks again."""
    driver.flush(_LAST_WORDS_SECONDS)
    os._exit(code)


class _Agenda:
    """The driver's messages in their order, with micro-batches in the gaps and before an update."""

    def __init__(self, inbox: Inbox, rank: Rank) -> None:
        self._inbox, self._rank = inbox, rank
        self._waiting: list[object] = []

    def next(self) -> object:
        """None if there is nothing to do. That too is passed on, and tells the other ranks that this one lives."""
        learner = self._rank.learner
        with suppress(queue.Empty):
            while True:
                self._waiting.append(self._inbox.get_nowait())
        if not self._waiting:
            if not self._rank.resting and learner.worth_starting:
                return Work()
            try:
                self._waiting.append(self._inbox.get(timeout=PASS_SECONDS / 2))
            except queue.Empty:
                return None
        if isinstance(self._waiting[0], FinishStep):
            # A checkpoint on a signal, or a sampler that needs weights, must not wait for the whole step.
            for place, message in enumerate(self._waiting):
                if _version_of(message) == learner.version:
                    return self._waiting.pop(place)
            if learner.has_work:
                return Work()
        if isinstance(message := self._waiting.pop(0), Exception):
            raise message
        return message if _version_of(message) in (None, learner.version) else None


def _version_of(message: object) -> int | None:
    match message:
        case Publish(version) | WriteCheckpoint(version):
            return version
    return None
