import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flat_reference import flat_gradients, plain_model, random_groups, relative_error, train_episodes
from rollwright.learner.checkpoint import save_learner
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.types.errors import RunError


def cuda_failure():
    raise torch.OutOfMemoryError("CUDA out of memory")


def python_failure():
    raise MemoryError


def cpu_failure():
    torch.empty(1 << 60, dtype=torch.uint8)


def make_learner(folder, groups, **options):
    learner = Learner(load_policy_model(folder, precision="fp32"), **options)
    for group in groups:
        learner.add(train_episodes(group))
    return learner


def inject(learner, where, when, fail=cuda_failure):
    """In the first layer, which backward reaches after it has added to the gradients of the others."""

    def check(tensor):
        if when(tensor.shape[1]):
            fail()

    def hook(_module, _inputs, output):
        if where == "forward":
            check(output)
        elif output.requires_grad:
            output.register_hook(check)

    learner.policy_model.module.model.layers[0].mlp.register_forward_hook(hook)


def finish_with_flat_gradient(learner, folder, groups):
    while learner.has_work:
        learner.work()
    sums = {name: weight.grad.clone() for name, weight in learner.policy_model.trainable().items()}
    result = learner.finish_step(0.0)
    loss, reference = flat_gradients(plain_model(folder), groups)
    assert relative_error({name: s / result.metrics["tokens_trained"] for name, s in sums.items()}, reference) < 1e-4
    assert result.metrics["loss"] == pytest.approx(loss, rel=1e-4)
    return result


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("fail", [cuda_failure, python_failure, cpu_failure])
def test_running_out_of_memory_halves_the_micro_batch_for_good_and_keeps_the_gradient(tiny, where, fail):
    groups, sizes = random_groups(1), []
    learner = make_learner(tiny(), groups, micro_batch_tokens=40)
    inject(learner, where, lambda size: sizes.append(size) or len(sizes) == 2, fail)
    result = finish_with_flat_gradient(learner, tiny(), groups)
    (note,) = result.notes
    assert "out of memory" in note
    assert result.metrics["micro_batch_tokens"] == min(40, sizes[1]) // 2
    later = learner.finish_step(0.0)
    assert later.metrics["micro_batch_tokens"] == result.metrics["micro_batch_tokens"] and not later.notes


def test_a_sequence_that_does_not_fit_is_cut(tiny):
    groups = random_groups(1, prompt_length=100)
    learner = make_learner(tiny(), groups)
    inject(learner, "backward", lambda size: size > 90)
    (note,) = finish_with_flat_gradient(learner, tiny(), groups).notes
    assert "`micro_batch_tokens`" in note


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_small_micro_batch_that_does_not_fit_turns_on_activation_checkpointing(tiny, name):
    groups = random_groups(1)
    learner = make_learner(tiny(name), groups)
    layer = learner.policy_model.module.model.layers[0]
    inject(learner, "backward", lambda _: "forward" not in vars(layer))
    *halvings, last = finish_with_flat_gradient(learner, tiny(name), groups).notes
    assert "`activation_checkpointing`" in last
    assert all("`micro_batch_tokens`" in note for note in halvings)


def test_when_nothing_helps_the_error_says_what_to_change(tiny):
    learner = make_learner(tiny(), random_groups(1))
    inject(learner, "forward", lambda _: True)
    with pytest.raises(RunError, match=r"one sequence.*`max_context`"):
        learner.finish_step(0.1)


def test_other_errors_are_not_taken_for_lack_of_memory(tiny):
    learner = make_learner(tiny(), random_groups(1))
    inject(learner, "forward", lambda _: True, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        learner.work()


def test_weights_whose_update_ran_out_of_memory_are_neither_saved_nor_trained_on(tiny, tmp_path):
    learner = make_learner(tiny(), random_groups(1))
    learner.optimizer.inner.register_step_post_hook(lambda *_: cuda_failure())
    with pytest.raises(RunError, match="optimizer ran out of memory"):
        learner.finish_step(0.1)
    with pytest.raises(RunError, match="failed halfway"):
        save_learner(learner, tiny(), tmp_path)
    with pytest.raises(RunError, match="failed halfway"):
        learner.finish_step(0.1)


UNDER_A_LIMIT = """
import random, resource, sys
import psutil
from flat_reference import train_episodes, make_group, make_turn, random_ids
from learner.test_memory import finish_with_flat_gradient, make_learner

rng = random.Random(0)
turns = [[make_turn(random_ids(rng, 300), random_ids(rng, 2))] for _ in range(60)]
groups = [make_group(turns, [rng.random() for _ in turns])]
make_learner(sys.argv[1], [groups[0][:2]]).finish_step(0.0)  # Loads every library while there is room.
learner = make_learner(sys.argv[1], groups, micro_batch_tokens=20_000)
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (32 << 20), limits[1]))
while learner.has_work:
    learner.work()
resource.setrlimit(resource.RLIMIT_AS, limits)
print(finish_with_flat_gradient(learner, sys.argv[1], groups).notes)
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="Limits a CPU's memory on Linux")
def test_a_real_failure_to_allocate_is_survived(tiny):
    command = [sys.executable, "-c", UNDER_A_LIMIT, tiny()]
    # Or else the pass may fit in address space that malloc has reserved already, in a thread's arena or in its heap.
    env = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "ran out of memory" in done.stdout
