import pytest
import reasoning_gym
from reasoning_gym.composite import DatasetSpec

import rollwright as rw
from envs.playing import play_together
from rollwright import envs

EVALUATING = [
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
]


def scored(questions, example, reply):
    (episode,) = play_together(None, [example], [reply], rewards={"score": questions.score})
    assert episode.status == "ok", episode.reason
    return episode.reward


def test_a_seed_gives_the_librarys_question_and_the_prompt_holds_nothing_else():
    entry = reasoning_gym.create_dataset("chain_sum", seed=0, size=9, min_digits=4, max_digits=4)[8]
    example = envs.reasoning_gym("chain_sum", options={"min_digits": 4, "max_digits": 4})(8)
    system, user = example["messages"]
    assert (user, example["target"]) == ({"role": "user", "content": entry["question"]}, entry["answer"])
    assert "<answer>" in system["content"]
    assert entry["answer"] not in str(example["messages"])


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("Let me add them up. <answer> {} </answer> Done.", 1),
        ("<answer>no</answer> Or rather <answer>{}</answer>", 1),
        ("<answer>{}</answer> Or rather <answer>no</answer>", 0),
        ("<answer>{}", 0),
        ("{}</answer>", 0),
        ("", 0),
    ],
)
def test_only_the_last_tagged_answer_is_scored(reply, reward):
    questions = envs.reasoning_gym("chain_sum")
    assert scored(questions, questions(4), reply.format(questions(4)["target"])) == reward


def test_a_generator_that_draws_from_the_global_one_is_repeatable():
    questions = envs.reasoning_gym("list_functions")
    assert questions(2) == questions(2) != questions(4)


@pytest.mark.parametrize("name", EVALUATING)
def test_scorers_that_evaluate_accept_right_answers_and_run_no_code(name, tmp_path):
    questions, mark = (
        envs.reasoning_gym(name, options={"n": 5, "max_remove": 3} if name == "n_queens" else {}),
        tmp_path / "ran",
    )
    example, code = questions(2), f"open({str(mark)!r}, 'w').close()"
    assert scored(questions, example, f"<answer>{example['target']}</answer>") == 1
    assert scored(questions, example, f"<answer>{code}</answer>") == 0
    assert not mark.exists()
    reasoning_gym.get_score_answer_fn(name)(code, example["entry"])
    assert mark.exists()  # The library alone does run it.


def test_a_list_of_decimals_is_let_through():
    questions = envs.reasoning_gym("number_sorting")
    assert scored(questions, questions(2), f"<answer>{questions(2)['target']}</answer>") == 1


def test_a_composite_is_guarded_too(tmp_path):
    questions = envs.reasoning_gym("composite", options={"datasets": [DatasetSpec("spiral_matrix", 1.0, {})]})
    example = questions(2)
    assert scored(questions, example, f"<answer>{example['target']}</answer>") == 1
    assert scored(questions, example, f"<answer>open({str(tmp_path / 'ran')!r}, 'w').close()</answer>") == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chainsum", {}, "Did you mean 'chain_sum'"),
        ("chain_sum", {"terms": 3}, "terms"),
        ("chain_sum", {"min_terms": 0}, "min_terms"),
        ("chain_sum", {"seed": 3}, "Leave `seed` and `size` out"),
    ],
)
def test_mistakes_are_reported_at_once(name, options, message):
    with pytest.raises(rw.SettingsError, match=message):
        envs.reasoning_gym(name, options=options)
