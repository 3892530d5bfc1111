"""Trains a workload with TRL's GRPOTrainer and records each step."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch._dynamo.utils import counters
from transformers import AutoModelForImageTextToText, AutoProcessor, CompileConfig, TrainerCallback
from transformers.modeling_layers import GradientCheckpointingLayer
from trl import GRPOConfig, GRPOTrainer

from timing import Job, Step, serve
from workloads import LR, Message, ToolWorkload, VisionWorkload, Workload, reward

# The fastest that were measured on two cores. Smaller micro-batches need less memory. Eager attention, a static cache
# and continuous batching gained nothing. Only 4 was tried on vision, whose sequences are like those of maths.
MICRO_BATCH = {"maths": 4, "agent": 16, "agent-scattered": 16, "vision": 4, "hybrid": 16, "hybrid-scattered": 16}
# One row of 1,100 tokens fills the matrix products, and alone it needs neither padding nor a mask.
MICRO_BATCH["tool-agent"] = 1
LOADING = {"dtype": torch.float32, "attn_implementation": "sdpa"}


def configure(job: Job, workload: Workload, out: Path) -> dict[str, Any]:
    micro_batch = job.trl_micro_batch or MICRO_BATCH[workload.name]
    return {
        "output_dir": str(out),
        "max_steps": job.steps,
        "num_generations": workload.group_size * workload.rows_per_episode,
        "max_completion_length": workload.max_tokens,
        "temperature": 1.0,
        "beta": 0.0,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "shuffle_dataset": False,
        # One generation per update, so TRL needs no pass for the old log-probabilities.
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.rows_per_step // micro_batch,
        # TRL turns both on by default. One repeats the forward pass, and the other is not fp32.
        "gradient_checkpointing": False,
        "bf16": False,
        "model_init_kwargs": None if isinstance(workload, VisionWorkload) else LOADING,
        "optim": "adamw_torch_fused",
        "torch_compile": "model" in job.trl_compile,
        "use_cpu": True,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }


class Recorder(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._last = time.perf_counter()
        self.sampling_seconds = 0.0
        self.rows = 0

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "num_tokens" not in logs:  # The closing summary.
            return
        now = time.perf_counter()
        step = Step(
            seconds=now - self._last,
            ended_at=time.time(),
            flat_tokens=round(logs["num_tokens"]) - sum(step.flat_tokens for step in self.steps),
            sampled_tokens=round(logs["completions/mean_length"] * self.rows),
            any_flat_group=logs["frac_reward_zero_std"] > 0,
            sampling_seconds=self.sampling_seconds,
            compiled_graphs=counters["stats"]["unique_graphs"] - sum(step.compiled_graphs for step in self.steps),
            rows=self.rows,
        )
        self.steps.append(step)
        self._last = now


class TimedTrainer(GRPOTrainer):
    def __init__(self, **arguments: Any) -> None:
        self.recorder = Recorder()
        super().__init__(**arguments, callbacks=[self.recorder])

    def _generate(self, prompts: list[Any]) -> Any:
        started = time.perf_counter()
        prompt_ids, *rest = super()._generate(prompts)
        self.recorder.sampling_seconds, self.recorder.rows = time.perf_counter() - started, len(prompt_ids)
        return prompt_ids, *rest


def play_every_turn(workload: Workload, short_warm_up: bool, _prompts: list[str], trainer: GRPOTrainer) -> dict:
    """A step of one group, with a row for each turn. The episodes' turns are one batch, as in TRL's loop for tools."""
    tokenizer, step = trainer.processing_class, trainer.state.global_step
    example = workload.example(step)
    conversations = [list(example.prompt) for _ in example.observations]
    prompt_ids, completion_ids = [], []
    for observations in zip(*example.observations, strict=True):
        prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
        replies = trainer._generate_single_turn(prompts, None, {}, 1)[0]
        prompt_ids += prompts
        completion_ids += replies
        if short_warm_up and step == 0:
            # One turn at full size runs all the code. The other rows must exist, so they are as short as can be.
            missing = workload.rows_per_step - len(prompts)
            prompt_ids += [prompts[0][-1:]] * missing
            completion_ids += [replies[0]] * missing
            break
        for messages, reply, observation in zip(conversations, replies, observations, strict=True):
            said = tokenizer.decode(reply, skip_special_tokens=True)
            messages += [{"role": "assistant", "content": said}, observation]
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


def spare_long_prompts(model: torch.nn.Module, max_tokens: int) -> None:
    """Takes away two costs of TRL's training pass that change no gradient, and for which it has no setting.

    It pads each prompt to the step's longest. And without Triton it computes the logits of the prompts too.
    """
    kept = max_tokens + 1

    def trim_inputs(_module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("fused_lm_head"):
            start = int(kwargs["attention_mask"].any(dim=0).nonzero()[0])
            trimmed = {name: kwargs[name][:, start:] for name in ("input_ids", "attention_mask")}
            kwargs = kwargs | trimmed | {"labels": kwargs["labels"][:, start:][:, -kept:]}
        return args, kwargs

    def trim_states(_module: Any, _args: tuple, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state[:, -kept:]

    model.register_forward_pre_hook(trim_inputs, with_kwargs=True)
    model.base_model.register_forward_hook(trim_states)


def compile_layers(model: torch.nn.Module) -> None:
    """For training only: a pass with a cache reads its layer's index, so each layer would be compiled by itself."""

    def forward(eager: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)

    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and any(weight.requires_grad for weight in layer.parameters()):
            layer.forward = partial(forward, layer.forward, torch.compile(layer.forward, dynamic=True))


def compile_generate(trainer: GRPOTrainer) -> None:
    """TRL turns this off, and transformers leaves it off on a CPU. The cache's length is left free to change."""
    config = trainer.generation_config
    config.disable_compile, config.cache_implementation = False, "static"
    config.compile_config = CompileConfig(dynamic=True, mode="default")
    config.compile_config._compile_all_devices = True


def by_index(group_size: int, completions: list[Any], **_: Any) -> list[float]:
    """A turn's rows are in the order of their episodes, so each row gets its episode's reward."""
    return [reward(position % group_size) for position in range(len(completions))]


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


def make_trainer(job: Job, workload: Workload, out: Path) -> TimedTrainer:
    prompts = [workload.example(position).history for position in range(job.steps * workload.groups_per_step)]
    plays = isinstance(workload, ToolWorkload)
    trainer = TimedTrainer(
        **model_arguments(workload),
        args=GRPOConfig(**configure(job, workload, out)),
        reward_funcs=partial(by_index, workload.group_size),
        train_dataset=Dataset.from_list([row(prompt) for prompt in prompts]),
        # A compiler must meet every shape while warming up.
        rollout_func=partial(play_every_turn, workload, not job.trl_compile) if plays else None,
    )
    if plays:
        spare_long_prompts(trainer.model, workload.max_tokens)
    if "layers" in job.trl_compile:
        compile_layers(trainer.model)
    if "generate" in job.trl_compile:
        compile_generate(trainer)
    return trainer


def train(job: Job, workload: Workload, out: Path) -> list[Step]:
    trainer = make_trainer(job, workload, out)
    trainer.train()
    return trainer.recorder.steps


if __name__ == "__main__":
    serve(train)
