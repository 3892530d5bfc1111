import math
import random
from collections import Counter

import pytest
import torch

from flat_reference import finite_ids, warped
from rollwright.model.loading import load_policy_model
from rollwright.sampler.engine import Sampler
from rollwright.sampler.filtering import filtered, kept_ids
from rollwright.types.turn import MAX_KEPT, TokenFilter
from sampler.support import Oracle, ask
from tiny_models import detokenize


def kept(logs, capped=False, **rules):
    return [ids.tolist() for ids in kept_ids(filtered(logs, TokenFilter(**rules), capped=capped))]


def test_a_nucleus_worked_by_hand():
    logs = filtered(torch.tensor([[0.2, 0.5, 0.3]]).log(), TokenFilter(top_p=0.7), capped=True)
    assert logs.exp()[0].tolist() == pytest.approx([0, 0.625, 0.375])


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_rules_equals_transformers(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    # Peaked and flat rows side by side, so that only some need a wider look.
    spreads = torch.tensor([[0.3], [1], [3], [10]], dtype=torch.float64)
    logits = spreads * torch.randn(4, rng.choice([7, 300, 3000]), generator=generator, dtype=torch.float64)
    logits[1, ::2] = -math.inf
    rules = {"top_k": rng.choice([1, 5, 100, 10**30]), "top_p": rng.random(), "min_p": rng.random() ** 4}
    rules = dict(rng.sample(sorted(rules.items()), rng.randint(1, 3)))
    ours = filtered(logits.log_softmax(-1), TokenFilter(**rules), capped=False)
    theirs = warped(logits, **rules).log_softmax(-1)
    assert [ids.tolist() for ids in kept_ids(ours)] == finite_ids(theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("rules", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.4}])
def test_tokens_that_tie_stay_together(rules):
    assert kept(torch.tensor([[0.2, 0.4, 0.05, 0.2, 0.15]]).log(), **rules) == [[0, 1, 3]]


@pytest.mark.parametrize("rules", [{"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"top_k": 1}])
def test_the_likeliest_token_is_always_kept(rules):
    assert kept(torch.tensor([[0.3, 0.6, 0.1]]).log(), **rules) == [[1]]


@pytest.mark.parametrize("rules", [{"top_p": 0.9}, {"min_p": 0.01}, {"top_p": 0.9, "min_p": 0.01}])
def test_only_a_recorded_set_that_is_too_large_is_capped(rules):
    falling = -torch.arange(5000, dtype=torch.float64)
    logs = torch.stack([falling / 2000, falling / 50]).log_softmax(-1)
    wide, narrow = finite_ids(warped(logs, **rules))
    assert len(narrow) < MAX_KEPT < len(wide)
    assert kept(logs, capped=True, **rules) == [wide[:MAX_KEPT], narrow]
    assert kept(logs, **rules) == kept(logs, capped=True, top_k=5000, **rules) == [wide, narrow]


def test_tokens_are_drawn_as_often_as_recorded_whatever_their_neighbours_ask(model):
    sampler = Sampler(load_policy_model(model, precision="fp32", frozen=True), detokenize, cache_tokens=1024)
    filters = [TokenFilter(top_k=3), None, TokenFilter(top_p=0.5)]
    requests = [ask(max_tokens=1, seed=seed, token_filter=filters[seed % 3]) for seed in range(3000)]
    drawn = [reply.token_ids[0] for reply in sampler.run_now(requests)]
    for first in range(3):
        shares = Oracle(model).distributions(requests[first], [0])[0].exp().tolist()
        counts = Counter(drawn[first::3])
        for token, share in enumerate(shares):
            assert abs(counts[token] - 1000 * share) <= 5 * math.sqrt(1000 * share)
    assert [sampler.run_now([request])[0].token_ids[0] for request in requests[:9]] == drawn[:9]
