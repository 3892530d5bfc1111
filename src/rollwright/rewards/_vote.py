"""A reward for data with no labels: agreement with the rest of the group."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from rollwright._records.episode import Episode
from rollwright.rewards._math import find_equal, is_cut_off, math
from rollwright.rewards._math_answer import Answer, bare_answer, stated_answer


def majority_vote(episodes: Sequence[Episode]) -> list[float]:
    """1 for the group's commonest final answer, and 0 for others. Only an evaluation reads a `target`, with `math`.

    Equivalent answers vote together. All that tie for the lead get 1, but it takes two votes to lead. A reply with no
    final answer has no vote.
    """
    # A training episode has no step yet when it is scored.
    if episodes and episodes[0].step is not None and episodes[0].example.get("target") is not None:
        return [math(episode) for episode in episodes]
    answers = [_ballot(episode) for episode in episodes]
    # Equivalence is not transitive (0.25, 25% and 25), so a fixed order keeps the result free of the episodes' own.
    spellings = Counter(sorted(filter(None, answers), key=lambda answer: answer.clause))
    parties: dict[Answer | None, Answer] = {}
    for answer, _ in spellings.most_common():
        with suppress(TimeoutError):  # An answer that is too slow to work out has no vote.
            parties[answer] = find_equal(answer, list(dict.fromkeys(parties.values()))) or answer
    votes = Counter(parties[answer] for answer in answers if answer in parties)
    most = max([2, *votes.values()])
    return [float(answer in parties and votes[parties[answer]] == most) for answer in answers]


def final_answer(episode: Episode) -> str | None:
    """What the last reply marks as its answer, or the whole of a reply that is no more than an answer."""
    answer = _ballot(episode)
    return None if answer is None else answer.option or answer.value or answer.clause


def _ballot(episode: Episode) -> Answer | None:
    answer = stated_answer(episode.answer)
    if answer is None and not is_cut_off(episode):
        answer = bare_answer(episode.answer)
    return answer if answer and any(character.isalnum() for character in answer.clause) else None
