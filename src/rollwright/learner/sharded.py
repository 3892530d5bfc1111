"""One rank of a learner. All ranks are given the same groups and calls, so each works out the same plan by itself."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.batching import Sample, plan_rounds, tree_tokens
from rollwright.learner.forward import Scores, score_samples
from rollwright.learner.learner import Learner
from rollwright.learner.memory import Budget
from rollwright.learner.optimizer import RowOptimizer
from rollwright.learner.parallelize import ShardedNetwork
from rollwright.model.model import PolicyModel
from rollwright.types.turn import Turn

_FILLER = Sample(Turn(prompt_ids=[0, 0], token_ids=[0], logprobs=[0.0], versions=[0], top_logprobs=[[]]), 0.0)


class _RankBudget(Budget):
    def __init__(self, policy_model: ShardedNetwork, tokens: int, *, stretch: bool) -> None:
        super().__init__(policy_model, tokens)
        self._process_group, self._stretch = policy_model.process_group, stretch

    def split(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        branching = not self._policy_model.unshared_because
        rounds = plan_rounds(samples, self.tokens, self._process_group.size, branching=branching, stretch=self._stretch)
        return [batches[self._process_group.rank] for batches in rounds]

    def fills_a_round(self, samples: Sequence[Sample]) -> bool:
        return len(super().split(samples)) >= self._process_group.size

    def shrink(self, failed: Sequence[Sample]) -> str:
        """The other ranks are halfway through the same pass, and cannot be called back."""
        raise MemoryError(f"{tree_tokens(failed)} tokens did not fit")


class ShardedLearner(Learner):
    policy_model: ShardedNetwork
    _budget: _RankBudget

    def __init__(
        self,
        policy_model: ShardedNetwork,
        *,
        objective: Objective | None = None,
        reference: ShardedNetwork | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        super().__init__(policy_model, objective=objective, reference=reference, micro_batch_tokens=micro_batch_tokens)
        self.process_group = policy_model.process_group
        self.optimizer = RowOptimizer(policy_model.trainable(), self.process_group, offload=False)
        # A size that is given may be the remedy for a lack of memory, which stretching would undo.
        self._budget = _RankBudget(policy_model, self.micro_batch_tokens, stretch=micro_batch_tokens is None)

    @property
    def worth_starting(self) -> bool:
        if not (gradient := self._gradient):
            return False
        return bool(gradient.passes) or self._budget.fills_a_round(gradient.samples[gradient.planned :])

    def _score(
        self, policy_model: PolicyModel, batch: Sequence[Sample], *, top_k: int = 0, states: bool = False
    ) -> Scores:
        """A rank with no batch still has to lend its rows to the others. It scores a filler, and keeps none of it."""
        assert isinstance(policy_model, ShardedNetwork)

        def score() -> tuple[Any, ...]:  # FSDP looks for a pass's tensors in a tuple.
            return tuple(vars(score_samples(policy_model, batch or [_FILLER], top_k=top_k, states=states)).values())

        parts = policy_model.gathered(score)
        return Scores(*(parts if batch else [part[:0] if isinstance(part, Tensor) else part and 0 for part in parts]))
