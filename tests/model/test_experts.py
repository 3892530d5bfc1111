import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flat_reference import flat_logprobs, make_turn, plain_model, relative_error
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.model.loading import load_policy_model, sampling_copy


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "grouped_mm" in str(function):
            self.dtypes.append({args[0].dtype, args[1].dtype})
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["qwen3_moe", "sinks"])
def test_experts_compute_in_the_runs_precision_and_are_trained_in_fp32(tiny, name):
    policy_model, plain = load_policy_model(tiny(name), precision="bf16"), plain_model(tiny(name))
    assert not policy_model.own_cache_because
    samples = text_samples([make_turn([5, 6, 7], [8, 9])])
    with GroupedProducts() as products:
        logprobs = score_samples(policy_model, samples).logprobs
        logprobs.sum().backward()
    # Two layers of two products, each with two more in the backward pass.
    assert products.dtypes == [{torch.bfloat16}] * 12
    flat_logprobs(plain, [5, 6, 7], [8, 9]).sum().backward()
    ours, expected = (
        {key: weight.grad for key, weight in module.named_parameters() if "experts" in key}
        for module in (policy_model.module, plain)
    )
    assert {gradient.dtype for gradient in ours.values()} == {torch.float32}
    assert relative_error(ours, expected) < 0.1

    copy = sampling_copy(policy_model)
    with torch.no_grad():
        for key in ours:
            policy_model.module.get_parameter(key).zero_()
        torch.testing.assert_close(score_samples(copy, samples).logprobs, logprobs, atol=2e-2, rtol=0)
