from collections import Counter

import pytest

from algorithms.batches import batch_builder, episode, group, step, turn


def played(version, *rewards):
    return group(*(episode(reward, turn(version=version)) for reward in rewards))


def ages(train_episodes, version):
    return [version - train_episode.turns[0].versions[0] for train_episode in train_episodes]


def test_whole_old_groups_join_the_fresh_ones_within_the_age_bound():
    taught, seen, first = (
        batch_builder(replay={"name": "rollout_replay", "max_age": 3}, groups_per_step=2),
        Counter(),
        {},
    )
    for version in range(150):
        train_episodes = step(taught, played(version, 1, 0), played(version, 0, 0, 1))
        old = train_episodes[5:]
        assert ages(train_episodes[:5], version) == [0] * 5 and {
            train_episode.updates for train_episode in train_episodes
        } == {(0,)}
        assert len({train_episode.group for train_episode in old}) == min(2 * version, 2)
        assert all(sum(each.reward for each in old if each.group == train_episode.group) == 1 for train_episode in old)
        assert all(
            first.setdefault(train_episode.id, train_episode.advantages) == train_episode.advantages
            for train_episode in train_episodes
        )
        assert taught.metrics == {"replayed": len(old), "replay_lag_max": max(ages(old, version), default=None)}
        seen.update(ages([train_episode for train_episode in old if train_episode.reward], version))
    assert seen.keys() == {1, 2, 3}
    assert all(75 < count < 125 for count in seen.values())


def test_flat_groups_are_not_replayed_and_a_step_of_failures_still_ages_the_rest():
    taught = batch_builder(replay={"name": "rollout_replay", "max_age": 2})
    useful = played(0, 1, 0)
    step(taught, played(0, 1, 1), useful)
    replayed = [[train_episode.id for train_episode in step(taught, group(None))] for _ in range(3)]
    assert replayed == [[each.id for each in useful]] * 2 + [[]]


def test_the_seed_decides_what_is_replayed():
    batches = [[played(version, 1, 0) for _ in range(8)] for version in range(4)]

    def replayed(seed):
        taught = batch_builder(replay="rollout_replay", seed=seed)
        return [[train_episode.id for train_episode in step(taught, *batch)] for batch in batches]

    assert replayed(0) == replayed(0) != replayed(1)


def of_lengths(right, wrong, version=0):
    pairs = [(1, count) for count in right] + [(0, count) for count in wrong]
    return group(*(episode(r, turn(tokens=n, version=version), turn(tokens=50 - n, train=False)) for r, n in pairs))


def in_update(number, train_episodes):
    return sorted((each.reward, len(each.turns[0].token_ids)) for each in train_episodes if each.updates == (number,))


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ([4, 1, 3, 2], [6, 8, 5, 7], [(0, 7), (0, 8), (1, 1), (1, 2)]),
        ([9], [1, 2], [(0, 2), (1, 9)]),
        ([], [1, 2], [(0, 2)]),
    ],
)
def test_rorecomp_trains_first_on_short_right_and_long_wrong_episodes(right, wrong, expected):
    train_episodes = step(batch_builder(replay={"name": "rorecomp", "share": 0.5}), of_lengths(right, wrong))
    assert in_update(0, train_episodes) == expected and len(train_episodes) == len(expected)


def test_the_rest_get_an_update_of_their_own_once_they_fill_a_step():
    options = {"name": "rorecomp", "share": 0.5, "min_chance": 1}
    taught = batch_builder(replay=options, groups_per_step=1, group_size=4)
    extra = [in_update(1, step(taught, of_lengths([1, 2 + n], [10 + n, 20], version=n))) for n in range(4)]
    assert extra == [[], [(0, 10), (0, 11), (1, 2), (1, 3)], [], [(0, 12), (0, 13), (1, 4), (1, 5)]]
    assert taught.metrics == {"replayed": 2, "replay_lag_max": 1}


def test_a_few_that_wait_are_trained_on_before_they_are_too_old():
    taught = batch_builder(replay={"name": "rorecomp", "share": 0.5, "min_chance": 1, "max_age": 2})
    extra = [in_update(1, step(taught, each)) for each in (of_lengths([1, 2], []), group(None), group(1))]
    assert extra == [[], [], [(1, 2)]]


def test_the_extra_update_grows_rare_and_takes_no_episode_twice_or_too_late():
    options = {"name": "rorecomp", "share": 0.5, "decay_steps": 200, "max_age": 3}
    taught, extra, uses = batch_builder(replay=options, groups_per_step=1, group_size=2), [], Counter()
    for version in range(500):
        train_episodes = step(taught, of_lengths([1, 2], [1, 2], version))
        extra.append(bool(in_update(1, train_episodes)))
        uses.update(train_episode.id for train_episode in train_episodes)
        assert max(ages(train_episodes, version)) <= 3
    # The cosine's mean is 0.95 over its first quarter, and 0.5 over its middle half.
    assert sum(extra[:50]) > 42 and 38 < sum(extra[50:150]) < 62 and 40 < sum(extra[200:]) < 80
    assert set(uses.values()) == {1}
