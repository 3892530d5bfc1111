"""`rollwright check --debug` and `evaluate(debug=True)`: the model runs in its workers, and the task's code here."""

from dataclasses import replace

from msgspec import structs

from rollwright.config.settings import Settings, model_source
from rollwright.data import load_for_evaluation
from rollwright.data.tasks import listed
from rollwright.driver.runtime import TaskPools, WorkerRuntime
from rollwright.driver.startup import check_for_endpoint, start_up
from rollwright.monitor.progress import Progress
from rollwright.orchestrator.failures import Failures
from rollwright.orchestrator.groups import Group
from rollwright.orchestrator.ports import Notice, Restarted
from rollwright.rollout.debugging import debug_episode, run_in_terminal
from rollwright.rollout.task_code import load_code
from rollwright.sampler.client import SamplerClient
from rollwright.sampler.protocol import Routes
from rollwright.types.episode import Episode, EpisodeJob
from rollwright.types.errors import SettingsError
from rollwright.types.request import ChatSpec, Endpoint
from rollwright.utils.redaction import public_messages

_HANDLING_SECONDS = 0.002


class _NoPools(TaskPools):
    """Has no workers, and passes the samplers' addresses to this process's own client."""

    routes = Routes({})
    client: SamplerClient | None = None

    def route(self, routes: Routes) -> None:
        self.routes = routes
        if self.client:
            self.client.update(routes)


class _DebugRuntime(WorkerRuntime):
    _tasks: _NoPools

    def _start_task_pools(self, counts: dict[str, int]) -> TaskPools:
        return _NoPools(self._workers, self._run_context.launcher, counts, [], [], self._run_context.emit)

    async def play(self, job: EpisodeJob, model: ChatSpec | Endpoint) -> Episode:
        task = load_code(self._settings.tasks[0])  # As a worker gets it: a reward model has its commit and its trust.
        route = self._samplers.assign(job.group, job.task, 1) if self._samplers else ""
        client = self._tasks.client = SamplerClient()
        client.update(self._tasks.routes)
        try:
            return await debug_episode(job, task, model, client.session(route, job.task).generate, self._poll)
        finally:
            client.update(Routes({}))  # Closes its connections.

    def _poll(self) -> None:
        """Lets a sampler that was lost be replaced, as in a run."""
        match self.next_event(_HANDLING_SECONDS):
            case Restarted(text) | Notice(text):
                Progress(None, 0).note(text)


def run_debug_trial(
    settings: Settings, *, example: int = 1, endpoint: Endpoint | None = None, as_in_training: bool = False
) -> tuple[Episode, ChatSpec | None]:
    """As `run_trial`, but plays one episode, on the first task's example of this number, counted from 1."""
    task = replace(settings.tasks[0], eval_data=None) if as_in_training else settings.tasks[0]
    settings = settings.model_copy(update={"steps": 0, "epochs": None, "lora": None})
    code = load_code(task)
    (data,) = load_for_evaluation([task], example)
    examples = listed(data.held_out)
    if len(examples) < example:
        raise SettingsError(f"Task {task.name!r} has {len(examples)} examples, so there is no example {example}.")
    group = Group(number=example - 1, task=task.name, example=examples[-1], size=1)
    if as_in_training:
        jobs = group.jobs(settings.seed, settings.temperature, settings.token_filter)
    else:
        group.evaluates = 0
        jobs = group.jobs(settings.seed, settings.held_out_temperature, settings.held_out_token_filter)
    if not endpoint:
        settings = settings.model_copy(update={"model": model_source(settings)})
    with _DebugRuntime(settings, [code], with_model=not endpoint) as runtime:
        model: ChatSpec | Endpoint
        if endpoint:
            check_for_endpoint([code], [data])
            model, notes = endpoint, list(data.notes)
        else:
            model, notes = start_up(runtime, settings, [code], [data])
        for note in notes:
            Progress(None, 0).note(note)
        episode = run_in_terminal(runtime.play(next(iter(jobs.values())), model))
        shown = public_messages(episode.reason, episode.output, episode.logged)
    (episode,) = Failures([task], {}).settle([structs.replace(episode, step=group.evaluates, **shown)])
    return episode, model if isinstance(model, ChatSpec) else None
