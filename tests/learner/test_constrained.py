"""Sampling and learning under a grammar. The oracle's masks come from a regular expression, not from llguidance."""

import json
from functools import cache

import pytest
import regex
import torch
from llguidance import LLParserLimits
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from flat_reference import make_group, plain_model, relative_error
from learner.test_gradients import learn
from rollout.walks import json_format
from rollwright.learner.batching import text_samples
from rollwright.learner.distributions import OTHER_MASKS
from rollwright.learner.forward import score_samples
from rollwright.model import constraints
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.constraints import GrammarCompiler
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.grammar import grammars_of
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from rollwright.types.turn import Grammar, Turn, replace_turn
from sampler.test_sampler import serve
from tiny_models import END, save_json_model

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{1,3}$"}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
}
_PARTS = [r"\{", '"name"', ":", '"[a-z]{1,3}"', ",", '"ok"', ":", "(?:true|false)", r"\}"]
REPLY = regex.compile(r"[ \n]{0,2}" + r"(?: |\n[ \t]{0,64})?".join(_PARTS) + "<end>")


class World:
    def __init__(self, folder):
        self.chat = ChatFormat(read_chat_spec(folder))
        self.policy_model, self.plain = load_policy_model(folder, precision="fp32"), plain_model(folder)
        tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.texts = [tokenizer.decode([id_], skip_special_tokens=False) for id_ in range(tokenizer.get_vocab_size())]
        self.allowed = cache(self._allowed)

    def request(self, schema=SCHEMA, **options):
        grammars = grammars_of(self.chat)
        grammar = grammars.grammar(grammars.shape(json_format(schema), "auto", {}, True), "", "", [])
        defaults = {"prompt_ids": [1, 70, 71], "max_tokens": 120, "end_ids": frozenset({END}), "grammar": grammar}
        return Request(**defaults | options)

    def sampler(self, **options):
        return Sampler(sampling_copy(self.policy_model), str, **{"cache_tokens": 4096} | options)

    def turns(self, requests, **options):
        replies = serve(self.sampler(**options), requests)
        return [
            Turn(prompt_ids=each.prompt_ids, reply=reply, grammar=each.grammar, temperature=each.temperature)
            for each, reply in zip(requests, replies, strict=True)
        ]

    def _allowed(self, text):
        if REPLY.fullmatch(text + "<end>"):
            return [END]
        return [id_ for id_, more in enumerate(self.texts) if REPLY.fullmatch(text + more, partial=True)]

    def logs(self, turn):
        """[tokens, head], from plain transformers."""
        logits = self.plain(torch.tensor([turn.prompt_ids + turn.token_ids])).logits[0, len(turn.prompt) - 1 : -1]
        bias = torch.full_like(logits, -torch.inf)
        for place in range(len(bias)):
            bias[place, self.allowed("".join(self.texts[id_] for id_ in turn.token_ids[:place]))] = 0
        return (logits / turn.temperature + bias).log_softmax(-1)

    def logprobs(self, turn):
        return self.logs(turn)[range(len(turn.reply)), turn.token_ids]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(save_json_model(tmp_path_factory.mktemp("json")))


@pytest.fixture(scope="module")
def turns(world):
    return world.turns(
        [world.request(seed=seed, temperature=(1.0, 0.7)[seed % 2], top_logprobs=3) for seed in range(4)]
    )


def test_the_sampler_and_the_learner_renormalise_over_the_oracles_masks(world, turns):
    scores = score_samples(world.policy_model, text_samples(turns))
    logs = torch.cat([world.logs(turn) for turn in turns]).detach()
    expected = torch.cat([world.logprobs(turn) for turn in turns]).tolist()
    assert [value for turn in turns for value in turn.logprobs] == pytest.approx(expected, abs=1e-5)
    assert scores.logprobs.tolist() == pytest.approx(expected, abs=1e-5)
    entropies = torch.distributions.Categorical(logits=logs).entropy()
    assert scores.entropies.tolist() == pytest.approx(entropies.tolist(), abs=1e-5)
    for top, row in zip([top for turn in turns for top in turn.top_logprobs], logs, strict=True):
        assert [id_ for id_, _ in top] == [id_ for id_ in row.topk(3).indices.tolist() if row[id_].isfinite()]


def test_the_gradient_is_that_of_plain_transformers(world, turns):
    rewards = torch.tensor([1.0, 0.0, 0.3, 0.1])
    metrics, gradients = learn(world.policy_model, [make_group([[turn] for turn in turns], rewards.tolist())])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    loss = -sum(advantage * world.logprobs(turn).sum() for advantage, turn in zip(advantages, turns, strict=True))
    world.plain.zero_grad()
    (loss / sum(len(turn.reply) for turn in turns)).backward()
    assert relative_error(gradients, {name: weight.grad for name, weight in world.plain.named_parameters()}) < 1e-4
    assert metrics["logprob_gap"] < 1e-5


def test_a_forced_token_costs_no_pass_and_no_row_of_the_head(world, monkeypatch):
    sampler, request = world.sampler(), world.request()
    (reply,) = serve(sampler, [request])
    chosen = sum(value != 0 for value in reply.logprobs)
    assert sampler.meter.take()["sampler/passes"] == chosen <= len(reply) - len('name"ok"rue<')

    rows, original = [], world.policy_model.log_distribution
    monkeypatch.setattr(world.policy_model, "log_distribution", lambda *args: rows.extend(args[1]) or original(*args))
    score_samples(
        world.policy_model, text_samples([Turn(prompt_ids=[1, 70, 71], reply=reply, grammar=request.grammar)])
    )
    assert len(rows) == chosen


def test_replies_that_are_all_forced_need_no_pass_and_give_no_gradient(world):
    sampler, grammar = world.sampler(), Grammar(f'start: "yes" <[{END}]>')
    (reply,) = serve(sampler, [world.request(grammar=grammar)])
    assert (reply.logprobs, sampler.meter.take()["sampler/passes"]) == ([0] * 4, 0)
    turn = Turn(prompt_ids=[1], reply=reply, grammar=grammar)
    assert learn(world.policy_model, [make_group([[turn], [turn]], [1.0, 0.0])])[0]["grad_norm"] == 0


def test_preemption_and_masks_on_several_threads_change_no_reply(world, turns, monkeypatch):
    monkeypatch.setattr(constraints, "_FEW_MATCHERS", 2)
    monkeypatch.setattr(constraints, "_threads", lambda: 2)
    longest = max(len(turn.reply) for turn in turns)
    sampler = world.sampler(cache_tokens=longest + 25)
    requests = [world.request(seed=n, temperature=turn.temperature, max_tokens=longest) for n, turn in enumerate(turns)]
    assert [reply.token_ids for reply in serve(sampler, requests)] == [turn.token_ids for turn in turns]
    assert sampler.preemptions


def test_tokens_whose_masks_the_learner_cannot_rebuild_give_no_gradient(world, turns):
    """As if a new llguidance read the same grammar otherwise: here it allows digits in the name too."""
    turn, policy_model = turns[0], world.policy_model
    changed = replace_turn(turn, grammar=replace(turn.grammar, source=turn.grammar.source.replace("a-z", "a-z0-9")))
    broken = replace_turn(turn, grammar=Grammar("start: %json ]"))
    same, other, none = (score_samples(policy_model, text_samples([each])) for each in (turn, changed, broken))
    assert policy_model.notes.pop() == OTHER_MASKS
    for scores in (other, none):
        assert scores.logprobs.tolist() == pytest.approx(turn.logprobs, abs=1e-5)
    dropped = ((same.entropies > 0) & (other.entropies == 0)).nonzero()[:, 0]
    assert 1 <= len(dropped) <= 3 and not none.entropies.any()
    assert not torch.autograd.grad(other.logprobs[dropped].sum(), policy_model.head.weight)[0].any()


def test_a_reply_that_passes_llguidances_limits_ends_alone(world, monkeypatch):
    """Replies under one grammar share a lexer. Each letter takes one more of its states, and digits take none."""
    monkeypatch.setattr(constraints, "LIMITS", LLParserLimits(max_lexer_states=60, verbose_errors=False))
    grammar = Grammar(f'start: ("a" /[a-z]{{100}}/ | "1" /[0-9]+/ "#" "#" "#") <[{END}]>\n// limited')
    ids = {text: id_ for id_, text in enumerate(world.texts)}
    requests = [world.request(grammar=replace(grammar, given=(ids[start],)), seed=n) for n, start in enumerate("1a1")]
    requests = [replace(request, temperature=0.0 if n == 1 else 50.0) for n, request in enumerate(requests)]
    for _ in range(2):
        sampler = world.sampler()
        sampler.add("late", requests[1])
        for _ in range(50):
            sampler.step()
        first, failed, second = serve(sampler, requests)
        assert (failed.finish_reason, first.finish_reason, second.finish_reason) == ("length", "stop", "stop")
        assert 0 < len(failed) < 100 and "states" in failed.fault and not first.fault


def forced(tokenizer, source, banned=()):
    """The tokens that a grammar forces, and those that it allows next."""
    constraint = GrammarCompiler(tokenizer.to_str, tokenizer.get_vocab_size()).start(Grammar(source), banned)
    tokens = []
    while (only := constraint.allowed().only) is not None:
        tokens.append(tokenizer.id_to_token(only))
        constraint.accept(only)
    return tokens, {tokenizer.id_to_token(id_) for id_ in constraint.allowed().ids()} or constraint.fault()


def test_sentencepiece_is_forced_no_leading_space_and_its_special_and_banned_tokens_are_no_text():
    pieces = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "<", "▁a", "ab", "<b>", "<image>"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<b>", "<image>")])
    tokens, allowed = forced(tokenizer, f"start: {json.dumps('ab aé')} /<.*/", banned=(vocabulary["<image>"],))
    assert (tokens, allowed) == (["ab", "▁a", "<0xC3>", "<0xA9>"], {"<", "<b>"})
    tokenizer.decoder = decoders.WordPiece()
    assert "WordPiece" in forced(tokenizer, 'start: "a"')[1]
