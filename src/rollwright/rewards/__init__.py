"""Built-in rewards. Each scores the model's last reply, and nothing that a tool or a user wrote.

- `text`: `exact` and `regex`, and how every reward reads an example's `target`.
- `math_reward`: `math` and `majority_vote`. `math_answer` finds the answer in a text, `math_notation` normalises it,
  and `math_compare` does the algebra, in the child process of `math_process`.
- `code_reward`: `unit_tests`. `code_source` analyses the tests, and `sandboxed` is the code that runs them.
- `llm_judge`: `judge`, which asks another model.
- `learned_reward`: `reward_model`, a sequence classifier. `model_batches` holds it, and batches its episodes.
"""

from rollwright.rewards.code_reward import unit_tests
from rollwright.rewards.learned_reward import reward_model
from rollwright.rewards.llm_judge import judge
from rollwright.rewards.math_reward import majority_vote, math, math_match
from rollwright.rewards.text import exact, regex

__all__ = ["exact", "judge", "majority_vote", "math", "math_match", "regex", "reward_model", "unit_tests"]
