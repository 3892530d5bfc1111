"""Trains a workload with TRL's GRPOTrainer and records each step."""

import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from timing import Job, Step, serve
from workloads import GROUP_SIZE, LR, Message, VisionWorkload, Workload, reward

# The fastest that were measured on two cores. Smaller micro-batches need less memory. Eager attention, a static cache
# and continuous batching gained nothing. Only 4 was tried on vision, whose sequences are like those of maths.
MICRO_BATCH = {"maths": 4, "agent": 16, "agent-scattered": 16, "vision": 4, "hybrid": 16, "hybrid-scattered": 16}
LOADING = {"dtype": torch.float32, "attn_implementation": "sdpa"}


def configure(job: Job, workload: Workload, out: Path) -> dict[str, Any]:
    micro_batch = MICRO_BATCH[workload.name]
    return {
        "output_dir": str(out),
        "max_steps": job.steps,
        "num_generations": GROUP_SIZE,
        "max_completion_length": workload.max_tokens,
        "temperature": 1.0,
        "beta": 0.0,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "shuffle_dataset": False,
        # One generation per update, so TRL needs no pass for the old log-probabilities.
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.groups_per_step * GROUP_SIZE // micro_batch,
        # TRL turns both on by default. One repeats the forward pass, and the other is not fp32.
        "gradient_checkpointing": False,
        "bf16": False,
        "model_init_kwargs": None if isinstance(workload, VisionWorkload) else LOADING,
        "optim": "adamw_torch_fused",
        "use_cpu": True,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }


class Recorder(TrainerCallback):
    def __init__(self, episodes_per_step: int) -> None:
        self.steps: list[Step] = []
        self._episodes_per_step = episodes_per_step
        self._last = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "num_tokens" not in logs:  # The closing summary.
            return
        now = time.perf_counter()
        step = Step(
            seconds=now - self._last,
            flat_tokens=round(logs["num_tokens"]) - sum(step.flat_tokens for step in self.steps),
            sampled_tokens=round(logs["completions/mean_length"] * self._episodes_per_step),
            any_flat_group=logs["frac_reward_zero_std"] > 0,
        )
        self.steps.append(step)
        self._last = now


def by_index(completions: list[Any], **_: Any) -> list[float]:
    return [reward(position % GROUP_SIZE) for position in range(len(completions))]


def model_arguments(workload: Workload) -> dict[str, Any]:
    if not isinstance(workload, VisionWorkload):
        return {"model": workload.model}
    # Given only a name, TRL would train the image encoder too, and use the processor's default settings.
    model = AutoModelForImageTextToText.from_pretrained(workload.model, **LOADING)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(workload.model, padding_side="left", **workload.image_args)
    return {"model": model, "processing_class": processor}


def row(prompt: list[Message]) -> dict[str, Any]:
    """TRL takes an image from a column of its own, and puts it before the text."""
    if isinstance(prompt[0]["content"], str):
        return {"prompt": prompt}
    ((image, text),) = (message["content"] for message in prompt)
    return {"prompt": [{"role": "user", "content": text["text"]}], "image": image["image"]}


def train(job: Job, workload: Workload, out: Path) -> list[Step]:
    prompts = [workload.example(position).history for position in range(job.steps * workload.groups_per_step)]
    recorder = Recorder(workload.groups_per_step * GROUP_SIZE)
    GRPOTrainer(
        **model_arguments(workload),
        args=GRPOConfig(**configure(job, workload, out)),
        reward_funcs=by_index,
        train_dataset=Dataset.from_list([row(prompt) for prompt in prompts]),
        callbacks=[recorder],
    ).train()
    return recorder.steps


if __name__ == "__main__":
    serve(train)
