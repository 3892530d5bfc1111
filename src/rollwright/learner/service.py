"""The process of one rank of a learner pool. Rank 0 hears the driver, and tells all ranks what to do next."""

import os
import queue
import sys
from contextlib import suppress

from rollwright.learner import distributed
from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.guard import describe
from rollwright.learner.memory import is_out_of_memory
from rollwright.learner.messages import (
    LEARNING,
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    LearnerLoaded,
    LoadLearner,
    Publish,
    Rendezvous,
    Rest,
    WriteCheckpoint,
)
from rollwright.learner.rank import Rank, RankWork
from rollwright.model.chat_spec import template_notes
from rollwright.model.startup import FILE_SECONDS, PASS_SECONDS, check_shared, hide_progress_bars, send_chat_spec
from rollwright.types.errors import RunError
from rollwright.workers import heartbeat
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel, own_host
from rollwright.workers.worker import OWN_FOLDER_VARIABLE, Died

_LAST_WORDS_SECONDS = 10.0

Inbox = queue.SimpleQueue[object]


def serve(driver: Channel) -> None:
    try:
        _serve(driver)
    except (RuntimeError, MemoryError) as error:
        if distributed.is_lost_peer(error):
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
    heartbeat.set_deadline(FILE_SECONDS)
    listen_to_driver(driver, inbox.put)
    process_group, rank = _start(driver, inbox)
    rank.learner.before_pass = lambda: heartbeat.set_deadline(PASS_SECONDS, LEARNING)
    agenda = _Agenda(inbox, rank)
    while True:
        heartbeat.set_deadline(PASS_SECONDS)
        order = process_group.broadcast(agenda.next() if process_group.leads else None)
        if order is None:
            continue
        learning = isinstance(order, RankWork | FinishStep)
        heartbeat.set_deadline(*((PASS_SECONDS, LEARNING) if learning else (FILE_SECONDS,)))
        try:
            answer = rank.obey(order)
        except (RuntimeError, MemoryError) as error:
            if learning and is_out_of_memory(error):
                _leave(driver, OUT_OF_MEMORY)
            raise
        if process_group.leads and answer is not None:
            driver.send(answer)


def _start(driver: Channel, inbox: Inbox) -> tuple[ProcessGroup, Rank]:
    setup = _expect(inbox)
    assert isinstance(setup, LoadLearner)
    check_shared(setup.shared)
    process_group = ProcessGroup(setup.rank, setup.ranks)
    hide_progress_bars(keep_downloads=process_group.leads)
    notes = template_notes(send_chat_spec(driver, setup.settings), setup.facts.templates) if process_group.leads else []
    if process_group.size > 1:
        try:
            _meet(driver, inbox, process_group)
        except RuntimeError as error:  # It may be the network's fault, which no exit code would explain.
            print(f"Rank {process_group.rank} of the learner cannot reach the others: {error}", file=sys.stderr)
            raise
    rank = Rank(setup, process_group)
    if setup.takes_turns:
        rank.obey(Rest())
    if process_group.leads:
        driver.send(
            LearnerLoaded(
                rank.learner.micro_batch_tokens, describe(rank.learner.policy_model, process_group.size) + notes
            )
        )
    return process_group, rank


def _meet(driver: Channel, inbox: Inbox, process_group: ProcessGroup) -> None:
    host = own_host()
    if process_group.leads:
        store, place = distributed.open_store(host, os.environ[OWN_FOLDER_VARIABLE])
        driver.send(Rendezvous(host, place))
    else:
        where = _expect(inbox)
        assert isinstance(where, Rendezvous)
        store = distributed.reach_store(where.host, where.place)
    distributed.join(process_group, store, host, FILE_SECONDS)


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
                return RankWork()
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
                return RankWork()
        if isinstance(message := self._waiting.pop(0), Exception):
            raise message
        return message if _version_of(message) in (None, learner.version) else None


def _version_of(message: object) -> int | None:
    match message:
        case Publish(version) | WriteCheckpoint(version):
            return version
    return None
