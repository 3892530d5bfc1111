"""Learning from tokens that top-k, top-p or min-p narrowed. The oracle is plain transformers, with its own warpers."""

from copy import deepcopy

import pyarrow.parquet
import pytest
import torch

from flat_reference import finite_ids, flat_gradients, flat_logprobs, make_group, plain_model, relative_error, warped
from learner.test_gradients import learn
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.engine import Sampler
from rollwright.store import export
from rollwright.store.entries import episode_from_entry, episode_to_entry
from rollwright.types.turn import TokenFilter, Turn
from rollwright.types.values import pack, unpack
from sampler.support import ask, save_served_model
from tiny_models import VOCABULARY, detokenize

RULES = [{"top_p": 0.6}, {"top_k": 4}, {"min_p": 0.3}, {"top_k": 8, "top_p": 0.9, "min_p": 0.1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_served_model(tmp_path_factory.mktemp("kept"))


def sample_turns(policy_model, rules):
    """Replies that share their first node, at which their sets differ or are absent."""
    requests = [
        ask(seed=seed, temperature=0.7, token_filter=each and TokenFilter(**each), record_kept=bool(each))
        for seed, each in enumerate([rules, rules, rules, None, {"top_k": 2}])
    ]
    replies = Sampler(sampling_copy(policy_model), detokenize, cache_tokens=1024).run_now(requests)
    return [Turn(prompt_ids=requests[0].prompt_ids, reply=reply, temperature=0.7) for reply in replies]


@torch.no_grad()
def sets_under(plain, turn, rules):
    logits = plain(torch.tensor([turn.prompt_ids + turn.token_ids])).logits[0, len(turn.prompt) - 1 : -1]
    return finite_ids(warped(logits[:, : len(VOCABULARY)] / turn.temperature, **rules))


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize("micro_batch_tokens", [7, 512])
def test_new_weights_are_renormalised_over_the_sets_that_old_ones_kept(folder, rules, micro_batch_tokens):
    policy_model, old = load_policy_model(folder, precision="fp32"), plain_model(folder)
    turns = sample_turns(policy_model, rules)
    assert [turn.kept_ids for turn in turns[:3]] == [sets_under(old, turn, rules) for turn in turns[:3]]

    new, generator = deepcopy(old), torch.Generator().manual_seed(0)
    for weight in new.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    policy_model.module.load_state_dict(new.state_dict())
    anew = [zip(turn.token_ids, sets_under(new, turn, rules), strict=True) for turn in turns[:3]]
    assert any(token not in ids for pairs in anew for token, ids in pairs)

    group = make_group([[turn] for turn in turns], [1.0, 0.0, 0.3, 0.6, 0.1])
    stored = [episode_from_entry(unpack(pack(episode_to_entry(episode)))) for episode in group]
    assert [episode.turns[0].kept_ids for episode in stored] == [turn.kept_ids for turn in turns]
    expected = [flat_logprobs(new, t.prompt_ids, t.token_ids, t.temperature, kept=t.kept_ids) for t in turns]
    ours = score_samples(policy_model, text_samples(turns)).logprobs
    assert ours.tolist() == pytest.approx(torch.cat(expected).tolist(), abs=1e-5)
    _, gradients = learn(policy_model, [stored], micro_batch_tokens=micro_batch_tokens)
    assert relative_error(gradients, flat_gradients(new, [group])[1]) < 1e-4


def test_the_entropy_is_over_the_set_and_a_set_of_one_has_none_and_no_gradient(folder):
    policy_model, plain = load_policy_model(folder, precision="fp32"), plain_model(folder)
    turn = sample_turns(policy_model, {"top_p": 0.4})[0]
    assert {len(ids) > 1 for ids in turn.kept_ids} == {True, False}
    logits = plain(torch.tensor([turn.prompt_ids + turn.token_ids])).logits[0, len(turn.prompt) - 1 : -1] / 0.7
    rows = zip(logits, turn.kept_ids, strict=True)
    expected = [torch.distributions.Categorical(logits=row[ids]).entropy().item() for row, ids in rows]
    assert score_samples(policy_model, text_samples([turn])).entropies.tolist() == pytest.approx(expected, abs=1e-5)

    certain = sample_turns(policy_model, {"top_k": 1})[:2]
    assert learn(policy_model, [make_group([[turn] for turn in certain], [1.0, 0.0])])[0]["grad_norm"] == 0


def test_an_export_counts_the_sets_in_what_it_holds_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_GROUP_IDS", 100)
    turn = Turn(prompt_ids=[1], token_ids=[2, 3], kept_ids=[range(100), [3]])
    export.EPISODE_WRITERS[".parquet"](make_group([[turn]] * 3, [0.0, 0.5, 1.0]), tmp_path / "episodes.parquet")
    file = pyarrow.parquet.ParquetFile(tmp_path / "episodes.parquet")
    assert file.num_row_groups == 3
    assert file.read().to_pylist()[2]["turns"][0]["kept_ids"] == [list(range(100)), [3]]
