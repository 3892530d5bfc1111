"""Turns whatever a task's `data` is into examples, with `messages` and `target` where they can be told.

- `tasks`: a task's training and held-out examples, and their overlap.
- `examples`: one checking pass over a source, and the sequence of examples.
- `sources`: files, Hugging Face data sets and iterables, and where their rows are kept.
- `file_names`: lists of files, and glob patterns.
- `readers`: CSV, JSON and Parquet, a row at a time. `harbor_tasks`: Harbor's task folders.
- `columns`, `images`: the prompt, the target and the images in a row.
- `demonstrations`: the conversations that a task imitates.
"""

from rollwright.data.examples import load_data, read_examples
from rollwright.data.tasks import load_for_evaluation, load_for_training, load_task_data

__all__ = ["load_data", "load_for_evaluation", "load_for_training", "load_task_data", "read_examples"]
