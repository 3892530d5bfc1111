"""Turns whatever a task's `data` is into examples, with `messages` and `target` where they can be told."""

from rollwright.data.examples import load_data, read_examples
from rollwright.data.tasks import load_for_evaluation, load_for_training, load_task_data

__all__ = ["load_data", "load_for_evaluation", "load_for_training", "load_task_data", "read_examples"]
