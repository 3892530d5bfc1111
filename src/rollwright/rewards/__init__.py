"""Built-in rewards. Each scores the model's last reply, and nothing that a tool or a user wrote."""

from rollwright.rewards.code_reward import unit_tests
from rollwright.rewards.llm_judge import judge
from rollwright.rewards.math_reward import majority_vote, math, math_match
from rollwright.rewards.text import exact, regex

__all__ = ["exact", "judge", "majority_vote", "math", "math_match", "regex", "unit_tests"]
