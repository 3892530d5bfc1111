"""A reward worker that has no tokenizer: each job brings the text of its replies."""

from collections.abc import Callable
from functools import partial

from rollwright.remote.wire import Order
from rollwright.rollout.service import Jobs, score_work, serve_tasks
from rollwright.utils.machine import default_memory_limit
from rollwright.workers.jobs import Played, ScoreEpisode, ScoreGroup
from rollwright.workers.process import WorkerProcess
from rollwright.workers.rpc import Channel
from rollwright.workers.worker import Deliver


class WrittenEpisode(Played):
    written: dict[tuple[int, ...], str]


class WrittenGroup(ScoreGroup):
    written: dict[tuple[int, ...], str]


def work_of(order: Order) -> Played | ScoreGroup:
    if order.group:
        return WrittenGroup(order.episodes, order.written)
    return WrittenEpisode(order.episodes[0], order.written)


def launch(deliver: Deliver, memory_limit: int | None) -> WorkerProcess:
    worker = WorkerProcess("remote.reward", deliver, memory_limit=memory_limit or default_memory_limit())
    worker.kind = "reward"  # Its death is judged as any reward worker's.
    return worker


def serve(driver: Channel) -> None:
    def make_handler(jobs: Jobs) -> Callable[[ScoreEpisode], None]:
        def handle(message: ScoreEpisode) -> None:
            assert isinstance(message.work, WrittenEpisode | WrittenGroup)
            written = message.work.written
            decode = (lambda ids: written[tuple(ids)]) if written else None
            jobs.start(message.job_id, partial(score_work, jobs, message.work, decode))

        return handle

    serve_tasks(driver, make_handler)
