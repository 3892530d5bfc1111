"""The learner service: one rank of the learner. Rank 0 hears the driver, and tells all ranks what to do next.

All ranks carry out the same orders in the same order, on their device threads. New weights go to the weight store or,
in the model worker, straight to the sampler in the same process: see `learner.colocated`. Checkpoints
are written in the background, and an order that would disturb one is held up until it is on the disk.
"""

import gc
import os
import queue
import sys
import time
import uuid
from functools import cached_property, partial
from typing import TYPE_CHECKING, NoReturn

import torch
from msgspec import Struct
from msgspec.structs import replace

from rollwright.learner import distributed
from rollwright.learner.capacity import check_fits
from rollwright.learner.checkpoint import load_learner
from rollwright.learner.checkpoint_writer import CheckpointWriter
from rollwright.learner.footprint import MemoryLayout
from rollwright.learner.guard import describe
from rollwright.learner.hosting import build_learner, export_model, trained_chat, weights_to_publish
from rollwright.learner.memory import is_out_of_memory
from rollwright.learner.memory_plan import MemoryPlan, plan_memory
from rollwright.learner.messages import (
    LEARNING,
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    Learn,
    LearnerLoaded,
    LoadLearner,
    Publish,
    Published,
    Rendezvous,
    Rest,
    Resting,
    WriteBest,
    WriteCheckpoint,
    WriteModel,
    unpack_objective,
)
from rollwright.model.arbiter import DeviceArbiter
from rollwright.model.chat_spec import template_notes
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.saving import TrainedChat, save_best
from rollwright.model.startup import (
    FILE_SECONDS,
    PASS_SECONDS,
    check_shared,
    hide_progress_bars,
    send_chat_spec,
    with_model_folder,
)
from rollwright.orchestrator.ports import BestSaved, ModelSaved, Saved
from rollwright.types.errors import RunError
from rollwright.types.step import StepResult
from rollwright.types.turn import Turn
from rollwright.weights.store import open_weight_store
from rollwright.weights.sync import Publisher
from rollwright.workers import heartbeat
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel, own_host
from rollwright.workers.worker import OWN_FOLDER_VARIABLE, Died

if TYPE_CHECKING:
    from rollwright.sampler.builtin import BuiltinBackend

_FLUSH_SECONDS = 10.0

Inbox = queue.SimpleQueue[object]
"""The driver's messages."""


class _MicroBatch(Struct):
    """The order to run one micro-batch on each rank."""

    more_to_come: bool


class LearnerService:
    def __init__(self, driver: Channel, inbox: Inbox, setup: LoadLearner, process_group: ProcessGroup) -> None:
        """Loads the base model. `start` does the rest, so that a sampler can size its cache in between."""
        self._driver, self._inbox, self._process_group = driver, inbox, process_group
        objective, colocated = unpack_objective(setup.objective), setup.weight_store is None
        with process_group.together():
            layout = MemoryLayout(
                ranks=process_group.size, offload=setup.offload, sampler=colocated, reference=bool(objective.kl)
            )
            footprint = check_fits(setup.settings, layout, disk=setup.facts.disk if process_group.leads else None)
        self.plan: MemoryPlan | None = None
        """How it shares the device with a sampler in this process."""
        if colocated and footprint:
            self.plan = plan_memory(setup.settings, footprint, layout, setup.facts.episode_tokens)
            tokens = self.plan.micro_batch_tokens or setup.settings.micro_batch_tokens
            settings = setup.settings.model_copy(update={"micro_batch_tokens": tokens})
            setup = replace(setup, settings=settings, offload=bool(self.plan.offloaded_bytes))
        self._setup = setup = replace(setup, settings=with_model_folder(setup.settings))
        scratch = None if colocated else setup.shared
        self.learner = build_learner(setup.settings, objective, process_group, scratch=scratch, offload=setup.offload)
        self.learner.guard.inherited = setup.facts.inherited
        self.learner.before_pass = lambda: heartbeat.set_deadline(PASS_SECONDS, LEARNING)
        self.writer = CheckpointWriter(self.learner)
        self._sampler: BuiltinBackend | None = None
        self._orders: list[object] = []
        self._resting = False
        self._takes_turns = bool(self.plan and self.plan.takes_turns)
        """Whether its gradients and activations need the memory of the sampler's cache."""
        self._has_turn = False
        self._probe: list[Turn] = []
        self._publisher: Publisher | None = None
        self._published: int | None = None
        self._new_learner_id()

    def attach(self, arbiter: DeviceArbiter) -> None:
        arbiter.learner = self
        self.writer.on_end = arbiter.wake

    def start(self, notes: list[str], sampler: "BuiltinBackend | None" = None) -> None:
        """`sampler` is one in this process, which then gets each version as soon as it is made."""
        learner, self._sampler = self.learner, sampler
        if sampler and self.plan and self.plan.cache_bytes:
            learner.make_room = partial(self._start_taking_turns, sampler)
        if self._setup.checkpoint:
            notes = notes + load_learner(learner, self._setup.checkpoint)
            if sampler:
                sampler.load_weights(learner.version, learner.policy_model.trainable())
        if self._setup.takes_turns:
            self.obey(Rest())
        if self._process_group.leads:
            notes = describe(learner.policy_model, self._process_group.size) + notes + self._take_notes()
            if sampler and self.plan:
                notes.append(self.plan.note(sampler.engine.capacity))
            self._driver.send(LearnerLoaded(learner.micro_batch_tokens, notes))

    @property
    def urgent(self) -> bool:
        return not self._inbox.empty() or self.writer.is_due or (bool(self._orders) and not self._is_held_up())

    @property
    def has_work(self) -> bool:
        """A gradient would keep the cache's memory until the update, so with turns it waits for a complete step."""
        return not self._resting and not self._takes_turns and self.learner.worth_starting

    def work(self) -> None:
        """Carries out the next order on all ranks. Even if there is none, the others learn that rank 0 lives."""
        leads = self._process_group.leads
        order = self._process_group.broadcast(self._next_order() if leads else None)
        if self.writer.is_due or self._disturbs_writer(order):
            saved = Saved(self.writer.finish())
            if leads:
                self._driver.send(saved)
        if order is None:
            return
        learning = isinstance(order, _MicroBatch | FinishStep)
        if learning:
            heartbeat.set_deadline(PASS_SECONDS, LEARNING)
        else:
            heartbeat.set_deadline(FILE_SECONDS)
        try:
            answer = self.obey(order)
        except (RuntimeError, MemoryError) as error:
            if self._sampler or not is_out_of_memory(error):
                raise
            if learning:
                _exit(self._driver, OUT_OF_MEMORY)
            raise
        if leads and answer is not None:
            self._driver.send(answer)

    def obey(self, order: object) -> object:
        """Returns the answer for the driver, if there is one."""
        assert not self._disturbs_writer(order)
        learner, source = self.learner, self._setup.settings.model
        self._resting = isinstance(order, Rest)
        if self._resting:
            with self._process_group.together():
                learner.offload()
            return Resting()
        learner.wake()
        if self._sampler and self._takes_turns and isinstance(order, _MicroBatch | FinishStep):
            self._take_turn(self._sampler)
        match order:
            case Learn(groups):
                for group in groups:
                    learner.add(group)
            case _MicroBatch(more_to_come):
                learner.work(more_to_come=more_to_come)
            case FinishStep(lr, probe):
                result = self._finish_and_sync(lr, self._sampler) if self._sampler else learner.finish_step(lr, probe)
                return replace(result, notes=[*result.notes, *self._take_notes()])
            case Publish(version, afresh):
                if afresh:
                    self._new_learner_id()
                return Published(version, 0 if version == self._published else self._publish(version))
            case WriteCheckpoint(_, folder):
                self.writer.start(source, folder, self._chat)
            case WriteModel(path, adapter_path):
                export_model(learner, source, path, adapter_path, self._chat)
                return ModelSaved()
            case WriteBest(path, score):
                assert learner.version == score.step, "the loop holds the next update back"
                learner.optimizer.check_whole()
                save_best(learner.policy_model, source, path, self._chat, score)
                return BestSaved(score)
        return None

    def _next_order(self) -> object:
        """The driver's messages in their order, with micro-batches in the gaps and before an update."""
        while not self._inbox.empty():
            self._orders.append(self._inbox.get())
        if not self._orders or self._is_held_up():
            return _MicroBatch(more_to_come=True) if self.has_work else None
        first = self._first_order()
        if isinstance(self._orders[first], FinishStep) and self.learner.has_work:
            return _MicroBatch(more_to_come=False)
        if isinstance(order := self._orders.pop(first), Exception):
            raise order
        return order if _version_of(order) in (None, self.learner.version) else None

    def _first_order(self) -> int:
        """A checkpoint on a signal, or a sampler that needs weights, must not wait for the whole step."""
        if isinstance(self._orders[0], FinishStep):
            for index, order in enumerate(self._orders):
                if _version_of(order) == self.learner.version:
                    return index
        return 0

    def _is_held_up(self) -> bool:
        """Whether the device goes to other work, until the checkpoint that is being written is on the disk."""
        order = self._orders[self._first_order()]
        if self._has_turn or not self._disturbs_writer(order):  # In its turn the sampler could not run anyway.
            return False
        passes_first = isinstance(order, FinishStep) and self.learner.has_work and not self._takes_turns
        return not passes_first

    def _disturbs_writer(self, order: object) -> bool:
        if isinstance(order, FinishStep | Rest):
            return self.writer.reads_live
        # The run ends once its model is saved, so the last checkpoint has to be there first.
        return isinstance(order, WriteCheckpoint | WriteModel | WriteBest) and self.writer.busy

    def _start_taking_turns(self, sampler: "BuiltinBackend") -> str | None:
        """The plan gave the cache all the spare memory, and the path of an episode may be far longer than it took."""
        if self._takes_turns:
            return None
        self._takes_turns = True
        gc.collect()  # The tensors of the pass that failed.
        sampler.engine.release_cache()
        return "The learner ran out of memory, and from now on takes turns with the sampler's cache."

    def _take_turn(self, sampler: "BuiltinBackend") -> None:
        """The turn lasts until the update, since the learner is `urgent` for as long as a `FinishStep` waits."""
        if self._has_turn:
            return
        self._has_turn = True
        self._probe = self._sample_probe(sampler)  # Later it would bring the cache back beside the gradient.
        sampler.engine.release_cache()

    def _sample_probe(self, sampler: "BuiltinBackend") -> list[Turn]:
        return sampler.probe(self._setup.settings.temperature) if self.learner.needs_probe else []

    def _finish_and_sync(self, lr: float, sampler: "BuiltinBackend") -> StepResult:
        """One turn on the device, because the sampler may share the very tensors that the optimizer changes."""
        learner = self.learner
        probe = self._probe if self._has_turn else self._sample_probe(sampler)
        started = time.monotonic()
        result = learner.finish_step(lr, probe)
        updated = time.monotonic()
        sampler.load_weights(learner.version, learner.policy_model.trainable())
        if self._takes_turns:
            self._has_turn = False
            torch.cuda.empty_cache()  # The cache's large tensors do not fit into the blocks that the learner leaves.
        times = {"update_seconds": updated - started, "sync_seconds": time.monotonic() - updated}
        return replace(result, metrics=result.metrics | times | sampler.engine.meter.take())

    def _take_notes(self) -> list[str]:
        """Of the fast paths that have given way since the last call."""
        notes = self._sampler.take_notes() if self._sampler else []
        for policy_model in filter(None, (self.learner.policy_model, self.learner.reference)):
            notes += policy_model.notes
            policy_model.notes.clear()
        return list(dict.fromkeys(notes))

    def _publish(self, version: int) -> int:
        """Returns the bytes that all ranks wrote."""
        weights = weights_to_publish(self.learner)
        with self._process_group.together():
            # Opened only now, since a new publisher deletes the weights of the learner before it.
            self._publisher = self._publisher or self._open_publisher()
            written = self._publisher.publish(version, weights)
        self._published = version
        return sum(self._process_group.gather(written))

    def _new_learner_id(self) -> None:
        """The next version is published as a full copy."""
        self._learner_id = self._process_group.broadcast(uuid.uuid4().hex)
        self._publisher = self._published = None

    def _open_publisher(self) -> Publisher:
        assert self._setup.weight_store
        try:
            store = open_weight_store(self._setup.weight_store)
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error
        return Publisher(store, self._process_group.rank, self._process_group.size, learner_id=self._learner_id)

    @cached_property
    def _chat(self) -> TrainedChat:
        return trained_chat(self._setup.settings, self._setup.facts.templates)


def serve(driver: Channel) -> None:
    """The process of one rank of a learner pool."""
    try:
        _serve(driver)
    except (RuntimeError, MemoryError) as error:
        if distributed.is_lost_peer(error):
            # NCCL reports faults of its own in the same way, so the user needs its words.
            driver.send(Died(cause=f"lost the other ranks ({error})", exit_code=PEER_LOST))
            _exit(driver, PEER_LOST)
        if isinstance(error, RunError) or not is_out_of_memory(error):
            raise
        raise RunError(
            "The learner ran out of memory for its weights. Raise its pool's `replicas`, set its `offload`, or in a "
            f"new run set `lora`. torch says: {error}"
        ) from None


def open_inbox(driver: Channel, arbiter: DeviceArbiter) -> Inbox:
    inbox: Inbox = queue.SimpleQueue()

    def deliver(message: object) -> None:
        inbox.put(message)
        arbiter.wake()

    listen_to_driver(driver, deliver)
    return inbox


def next_message(inbox: Inbox) -> object:
    if isinstance(message := inbox.get(), Exception):
        raise message
    return message


def _serve(driver: Channel) -> NoReturn:
    heartbeat.set_deadline(FILE_SECONDS)
    arbiter = DeviceArbiter()
    inbox = open_inbox(driver, arbiter)
    setup = next_message(inbox)
    assert isinstance(setup, LoadLearner)
    check_shared(setup.shared)
    process_group = ProcessGroup(setup.rank, setup.ranks)
    hide_progress_bars(keep_downloads=process_group.leads)
    notes = template_notes(send_chat_spec(driver, setup.settings), setup.facts.templates) if process_group.leads else []
    if process_group.size > 1:
        try:
            _join_ranks(driver, inbox, process_group)
        except RuntimeError as error:  # It may be the network's fault, which no exit code would explain.
            print(f"Rank {process_group.rank} of the learner cannot reach the others: {error}", file=sys.stderr)
            raise
    service = LearnerService(driver, inbox, setup, process_group)
    service.attach(arbiter)
    service.start(notes)
    if process_group.leads:
        arbiter.serve()
    while True:  # The other ranks wait inside `work`, for rank 0.
        heartbeat.set_deadline(PASS_SECONDS)
        service.work()


def _join_ranks(driver: Channel, inbox: Inbox, process_group: ProcessGroup) -> None:
    host = own_host()
    if process_group.leads:
        store, location = distributed.open_store(host, os.environ[OWN_FOLDER_VARIABLE])
        driver.send(Rendezvous(host, location))
    else:
        rendezvous = next_message(inbox)
        assert isinstance(rendezvous, Rendezvous)
        store = distributed.reach_store(rendezvous.host, rendezvous.location)
    distributed.join(process_group, store, host, FILE_SECONDS)


def _exit(driver: Channel, code: int) -> NoReturn:
    """The driver starts all ranks again."""
    driver.flush(_FLUSH_SECONDS)
    os._exit(code)


def _version_of(order: object) -> int | None:
    """The version that an order is about. It is ignored if the learner has another."""
    match order:
        case Publish(version) | WriteCheckpoint(version):
            return version
    return None
