"""Follows a run's scores: which model is worth keeping, and whether the run ends before its last step.

Invariant: the next update waits until the best model is saved. So a resume, or a new learner, can always get back to
the version that earned the score. All state here follows from the journal and from the record in best/.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Literal

from rollwright.config.settings import Settings
from rollwright.orchestrator.metrics import charged_to
from rollwright.orchestrator.ports import Journal
from rollwright.types.episode import Metrics
from rollwright.types.errors import RunError
from rollwright.types.life import EarlyEnd, EndRequest, HeldOutScore
from rollwright.types.step import ResumeState
from rollwright.utils.user_code import user_traceback

CallbackEvent = Literal["step", "evaluation"]
Callbacks = Mapping[str, Callable[[CallbackEvent, Metrics], object]]
"""By name."""


class RunLife:
    def __init__(
        self,
        settings: Settings,
        steps: int,
        resume_state: ResumeState,
        callbacks: Callbacks,
        journal: Journal,
        note: Callable[[str], None],
    ) -> None:
        self.end = early_end(settings, steps, resume_state, callbacks)
        self.last_step = resume_state.position.step if self.end else steps
        self.unsaved_best: HeldOutScore | None = None
        self.failure: RunError | None = None
        """Of a callback. The loop raises it once it has a checkpoint."""
        self._settings, self._steps, self._callbacks = settings, steps, callbacks
        self._journal, self._note = journal, note
        self._scores, self._kept = list(resume_state.scores), resume_state.kept
        self._unreported: Metrics | None = None
        """An evaluation that the callbacks get once its model is in best/, where they may look for it."""
        if _is_just_evaluated(resume_state):
            self._consider(self._scores[-1])
        best = best_of(self._scores)
        if settings.keep_best and best and best not in (self._kept, self.unsaved_best):
            note(
                f"Step {best.step} has the best held-out reward so far, but its model was not kept, so best/ is for "
                f"the best of the others. `rollwright export` with `--step {best.step}` writes it."
            )

    @property
    def goes_on(self) -> bool:
        return not (self.end or self.failure)

    def on_step(self, metrics: Metrics) -> None:
        self._call_back("step", metrics)

    def on_evaluation(self, metrics: Metrics) -> None:
        self._scores.append(score := HeldOutScore(metrics["step"], metrics["reward"]))
        self._consider(score)
        if end := _out_of_patience(self._scores, self._settings.patience):
            self._end_at(score.step, end)
        if self.unsaved_best:
            self._unreported = metrics
        else:
            self._call_back("evaluation", metrics)

    def on_best_saved(self, score: HeldOutScore) -> None:
        if score != self.unsaved_best:  # A lost learner and its successor have both answered.
            return
        self._kept, self.unsaved_best = score, None
        self._note(f"The model of step {score.step} is now in best/, with a held-out reward of {score.reward:.4g}.")
        metrics, self._unreported = self._unreported, None
        if metrics:
            self._call_back("evaluation", metrics)

    def _consider(self, score: HeldOutScore) -> None:
        # Without steps this is only an evaluation, which has no learner.
        if self._settings.keep_best and self._steps and _beats(score, self._kept):
            self.unsaved_best = score

    def _end_at(self, step: int, end: EarlyEnd) -> None:
        if step < self.last_step:
            self.end, self.last_step = end, step

    def _call_back(self, event: CallbackEvent, metrics: Metrics) -> None:
        """Each is called whatever the others do, since none is ever called for this event again."""
        step = metrics["step"]
        for name, callback in self._callbacks.items():
            try:
                with charged_to("callbacks"):
                    answer = callback(event, deepcopy(metrics))
            except Exception as error:
                self.failure = self.failure or RunError(
                    f"The callback {name!r} raised an exception on the event {event!r} of step {step}. Nothing is "
                    f"lost: mend or remove it, and the same command resumes the run.\n{user_traceback(error)}"
                )
                continue
            if _is_true(answer) and step < self.last_step:
                request = EndRequest(step, self._steps, name)
                self._journal.add_end_request(request)
                self._end_at(step, _as_requested(request))


def early_end(settings: Settings, steps: int, resume_state: ResumeState, callbacks: Callbacks) -> EarlyEnd | None:
    """Why a resumed run is to end where it stands, before its last step."""
    step, request = resume_state.position.step, resume_state.end_request
    if resume_state.unfinished or step >= steps:
        return None
    if request and request.step == step and request.steps >= steps and request.callback in callbacks:
        return _as_requested(request)
    return _out_of_patience(resume_state.scores, settings.patience) if _is_just_evaluated(resume_state) else None


def best_of(scores: Sequence[HeldOutScore]) -> HeldOutScore | None:
    best = None
    for score in scores:
        if _beats(score, best):
            best = score
    return best


def _beats(score: HeldOutScore, other: HeldOutScore | None) -> bool:
    """A tie goes to the earlier one, and an evaluation with no reward never wins."""
    return score.reward is not None and (other is None or other.reward is None or score.reward > other.reward)


def _is_just_evaluated(resume_state: ResumeState) -> bool:
    """Whether the learner will come back to the version of the latest evaluation."""
    scores = resume_state.scores
    return bool(scores) and scores[-1].step == resume_state.position.step and not resume_state.unfinished


def _out_of_patience(scores: Sequence[HeldOutScore], patience: int | None) -> EarlyEnd | None:
    if not patience or not (best := best_of(scores)):
        return None
    if (since := sum(score.step > best.step for score in scores)) < patience:
        return None
    evaluations = f"{since} evaluations have" if since > 1 else "one evaluation has"
    return EarlyEnd(
        "patience",
        f"`patience` ended the run at step {scores[-1].step}: {evaluations} not beaten the held-out reward of step "
        f"{best.step}, {best.reward:.4g}.",
    )


def _as_requested(request: EndRequest) -> EarlyEnd:
    return EarlyEnd("callback", f"The callback {request.callback!r} ended the run at step {request.step}.")


def _is_true(answer: object) -> bool:
    """NumPy's True counts. What a lambda happens to return, such as the count from `file.write`, does not."""
    return type(answer).__name__ in ("bool", "bool_") and bool(answer)
