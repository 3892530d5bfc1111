import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flat_reference import make_turn
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.model import logprobs
from rollwright.model.loading import load_policy_model
from rollwright.model.model import Distribution
from rollwright.model.parallelize import checkpoint_activations


class LargestTensor(TorchDispatchMode):
    """Sees every tensor that an operator makes, in the backward pass too."""

    def __init__(self, width=None):
        super().__init__()
        self.width, self.size = width, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.ndim and self.width in (None, tensor.shape[-1]):
                self.size = max(self.size, tensor.untyped_storage().nbytes())
        return result


def saved_bytes(function):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = function()
    return sum(storages.values()), result


@pytest.fixture
def policy_model(tiny, monkeypatch):
    policy_model = load_policy_model(tiny("qwen3"), precision="fp32")
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, policy_model.device.type, 50 * policy_model.vocabulary)
    monkeypatch.setitem(logprobs._PIECE_LOGITS, policy_model.device.type, 16 * policy_model.vocabulary)
    return policy_model


def test_chunked_logprobs_entropies_and_gradients_equal_the_naive_ones(policy_model):
    torch.manual_seed(0)
    with policy_model.device:
        hidden = torch.randn(120, 32, requires_grad=True)
        rows, tokens, mix = (
            torch.randint(120, (200,)),
            torch.randint(policy_model.vocabulary, (200,)),
            torch.randn(2, 200),
        )
    policy_model.head.bias = torch.nn.Parameter(torch.randn(policy_model.vocabulary, device=policy_model.device))
    inputs = (hidden, policy_model.head.weight, policy_model.head.bias)
    on_host = rows.cpu().numpy(), tokens.cpu().numpy()
    ours = torch.stack(logprobs.token_logprobs(policy_model, hidden, [Distribution(0.7)] * 120, *on_host))
    naive = torch.distributions.Categorical(logits=policy_model.head(hidden[rows]) / 0.7)
    reference = torch.stack([naive.log_prob(tokens), naive.entropy()])
    torch.testing.assert_close(ours, reference)
    gradients = [torch.autograd.grad((values * mix).sum(), inputs) for values in (ours, reference)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_logit_memory_stays_flat_when_the_length_doubles(policy_model):
    def measure(length):
        hidden = torch.randn(length, 32, requires_grad=True, device=policy_model.device)
        rows = np.arange(length)
        with LargestTensor(policy_model.vocabulary) as largest:
            kept, (values, entropies) = saved_bytes(
                lambda: logprobs.token_logprobs(policy_model, hidden, [Distribution()] * length, rows, rows * 0)
            )
            (values + entropies).sum().backward()
        return largest.size, kept - hidden.nbytes - 4 * rows.nbytes - entropies.nbytes

    assert measure(400) == measure(800)


def test_the_learners_memory_is_linear_in_its_tokens(policy_model):
    def measure(length):
        with LargestTensor() as largest:
            samples = text_samples([make_turn([5] * length, [6])])
            kept, scores = saved_bytes(lambda: score_samples(policy_model, samples))
            scores.logprobs.sum().backward()
        return largest.size, kept

    for short, long in zip(measure(2048), measure(8192), strict=True):
        assert long <= 4 * short


def test_activation_checkpointing_keeps_far_less(policy_model):
    samples = text_samples([make_turn([5] * 500, [6])])
    before, _ = saved_bytes(lambda: score_samples(policy_model, samples))
    checkpoint_activations(policy_model.module)
    after, _ = saved_bytes(lambda: score_samples(policy_model, samples))
    assert after < before / 4


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_later_pass_adds_to_the_heads_gradient_with_no_second_matrix(policy_model, accumulate):
    weight, rows = policy_model.head.weight, np.array([2, 0, 1])
    hidden = torch.randn(3, 32, device=policy_model.device)
    [once] = torch.autograd.grad(policy_model.head(hidden).log_softmax(1)[rows, rows].sum(), weight)
    through_autograd = []
    weight.register_hook(lambda gradient: through_autograd.append(gradient is not None))
    for _ in range(3):
        scores = logprobs.token_logprobs(policy_model, hidden, [Distribution()] * 3, rows, rows, accumulate=accumulate)
        scores[0].sum().backward()
    torch.testing.assert_close(weight.grad, 3 * once)
    assert sum(through_autograd) == (1 if accumulate else 3)
