"""`algorithms.log`, from each of the seven components."""

import math
from statistics import fmean

import pytest
import torch

import rollwright as rw
from algorithms.batches import batch_builder, group, step
from algorithms.flat_losses import algorithm_of
from algorithms.test_batches_resumed import train
from algorithms.tree_world import tree_world
from rollwright.algorithms import Selection, TokenBatch, log, needs
from rollwright.learner import forward
from rollwright.utils.tally import Tally


def of_components(metrics):
    return {key.removeprefix("algorithm/"): value for key, value in metrics.items() if key.startswith("algorithm/")}


def shaping(episodes):
    log("reward", [episode.reward for episode in episodes])
    return [episode.reward for episode in episodes]


def advantage(episodes):
    log("size", len(episodes))
    log("odd", torch.tensor([math.nan, math.inf, 3.0]))
    return [episode.reward for episode in episodes]


def replay(groups):
    log("groups", len(groups))
    return [groups]


@pytest.mark.parametrize("more", [{}, {"replay": replay}], ids=["as they come", "all at once"])
def test_a_step_has_the_mean_of_all_that_was_logged_for_it(more):
    builder = batch_builder(shaping=shaping, advantage=advantage, **more)
    step(builder, group(9, 9))
    step(builder, group(1, 0, 0), group(3))
    expected = {"shaping/reward": 1, "advantage/size": 2, "advantage/odd": 3}
    assert of_components(builder.metrics) == expected | ({"replay/groups": 2} if more else {})


def test_a_component_can_be_called_by_itself_and_a_mistake_names_its_line():
    assert shaping(group(1, 0)) == [1, 0]
    with pytest.raises(rw.RunError, match=r"""(?s)log\("x", "text"\).*The metric 'advantage/x' is 'text'"""):
        step(batch_builder(advantage=lambda episodes: log("x", "text")), group(1))


class Logging(Selection):
    def pick(self, examples, rng):
        log("index", index := rng.randrange(len(examples)))
        return index

    def observe(self, index, episodes):
        log("seen", [episode.reward for episode in episodes])


def keeps(episodes):
    log("tokens", [len(episode.turns[0].token_ids) for episode in episodes])
    return True


@pytest.mark.parametrize("fault", ["kill_driver", "replace_learner"])
def test_a_step_that_is_learned_again_reports_the_same(fault, tmp_path):
    settings = {"selection": Logging, "group_filter": keeps, "shaping": shaping, "advantage": advantage}
    unbroken = train(tmp_path / "unbroken", **settings)[0]
    expected = list(map(of_components, unbroken.metrics()))
    for number, metrics in enumerate(expected, start=1):
        episodes = [episode for episode in unbroken.episodes() if episode.step == number]
        assert metrics["selection/seen"] == metrics["shaping/reward"] == fmean(each.reward for each in episodes)
        assert metrics["group_filter/tokens"] == fmean(len(each.turns[0].token_ids) for each in episodes)
        assert metrics["selection/index"] == fmean({each.group: each.example["id"] for each in episodes}.values())
    run, taught = train(tmp_path / "broken", fault, 7.2, **settings)
    assert len(taught[4]) == 2
    assert list(map(of_components, run.metrics())) == expected


@pytest.fixture(scope="module")
def world(tiny):
    return tree_world(tiny)


def logging(scope):
    """A loss and a weight whose metrics follow from the episodes alone."""

    def report(batch):
        log("sampled", batch.sampled_logprobs)
        log("unlikely", (batch.sampled_logprobs < -4).where(batch.rewards > 0.5, math.nan))

    @needs(scope)
    def loss(batch):
        report(batch)
        return -batch.advantages * batch.logprobs

    @needs(scope)
    def weight(batch):
        report(batch)
        return torch.ones_like(batch.logprobs)

    return loss, weight


def expected_of(setting, groups):
    tokens = []
    for members in groups:
        mean = fmean(episode.reward for episode in members)
        for episode in members:
            if setting == "loss" or episode.reward != mean:
                tokens += [(each, episode.reward) for turn in episode.turns if turn.train for each in turn.logprobs]
    means = {"sampled": fmean(p for p, _ in tokens), "unlikely": fmean(p < -4 for p, reward in tokens if reward > 0.5)}
    return {f"{setting}/{name}": pytest.approx(value, rel=1e-6) for name, value in means.items()}


@pytest.mark.parametrize(
    ("scope", "tokens", "more"),
    [
        ("token", 12, {}),
        ("token", 1000, {"kl": 0.1}),
        ("token", 24, {"minibatches": 2, "passes": 2}),
        ("episode", 24, {}),
        ("batch", 24, {"minibatches": 3}),
    ],
)
def test_no_cut_and_no_skipping_of_tokens_changes_a_mean(world, scope, tokens, more):
    (learn, _, groups), (loss, weight) = world, logging(scope)
    of_weight = expected_of("loss_weights", groups)
    alone = of_components(learn({"loss_weights": weight, **more}, groups, tokens)[0])
    assert 0 <= alone.pop("loss/clipped") < 1 and alone == of_weight
    both = of_components(learn({"loss": loss, "loss_weights": weight, **more}, groups, tokens)[0])
    assert both == expected_of("loss", groups) | of_weight
    assert both["loss/sampled"] != of_weight["loss_weights/sampled"]


def test_passes_that_are_run_again_for_lack_of_memory_count_once(world, monkeypatch):
    learn, _, groups = world
    score, calls = forward.score, []

    def failing(*arguments, **options):
        calls.append(torch.is_grad_enabled())
        if calls[-1] and calls.count(True) == 3:
            raise torch.OutOfMemoryError("out of memory")
        return score(*arguments, **options)

    monkeypatch.setattr(forward, "score", failing)
    assert of_components(learn({"loss": logging("token")[0]}, groups, 40)[0]) == expected_of("loss", groups)
    assert calls.count(True) > 3


def evaluate(scope, value, device="cpu"):
    @needs(scope)
    def loss(batch):
        log("x", value(batch))
        return batch.logprobs

    names = ("logprobs", "sampled_logprobs", "start_logprobs", "old_logprobs", "advantages", "entropy", "rewards")
    batch = TokenBatch(**dict.fromkeys((*names, "episodes", "turns"), torch.arange(4.0, device=device)))
    algorithm_of(loss=loss).objective(batch, None, logged := Tally())
    return logged


@pytest.mark.parametrize("value", [lambda batch: batch.logprobs.mean(), lambda batch: 1.5])
def test_one_number_is_taken_only_from_a_loss_that_sees_the_whole_update(value):
    assert evaluate("batch", value).read().means() == {"loss/x": 1.5}
    for scope in ("token", "episode"):
        with pytest.raises(ValueError, match=r"one value for each of the 4 tokens\. Do not average"):
            evaluate(scope, value)


def test_logging_reads_nothing_back_from_the_device():
    """A tensor on the meta device has no values, so any read of one raises."""
    logged = evaluate("token", lambda batch: batch.logprobs > 1, device="meta")
    with pytest.raises(RuntimeError, match="meta"):
        logged.read()
