"""Episodes with many turns and branches to write into a journal, and the viewer's answers about episodes."""

import json

from monitor.journals import BEGAN, turn
from rollwright.monitor.viewer.run import open_runs
from rollwright.store.export import to_json
from rollwright.types.episode import Episode, Span

SYSTEM = {"role": "system", "content": "You are a careful software engineer.\n" + "Follow the project's style.\n" * 12}
TASK = "parse_date('2100-02-29') returns a date, but 2100 is no leap year.\nMend it, and keep the tests passing."
PATCH = """def is_leap(year: int) -> bool:
    if year % 100 == 0:
        return year % 400 == 0
    return year % 4 == 0
"""
MOVES = [
    ("I should see what fails before I change anything.", "", "bash", {"command": "pytest -q tests/test_dates.py"}),
    ("The failure is in the leap year check. Who else calls it?", "", "bash", {"command": "grep -rn is_leap src"}),
    ("It tests only for a multiple of 4.", "The rule for centuries is missing.", "read", {"path": "src/dates.py"}),
    ("A century is a leap year only if 400 divides it.", "", "edit", {"path": "src/dates.py", "new": PATCH}),
]


def said(role, content):
    return {"role": role, "content": content}


def result(number, lines):
    if number % len(MOVES) == 3:
        return f"Edited src/dates.py, revision {number}."
    if number % len(MOVES) == 1:
        return "\n".join(
            f"src/calendar_{number}.py:{line + 1}: days = 366 if is_leap(year) else 365" for line in range(lines)
        )
    if number % len(MOVES) == 2:
        return "\n".join(
            [f"# src/dates.py, as of turn {number}", *["    return year % 4 == 0  # Is it so simple?"] * (lines - 1)]
        )
    passed = [f"tests/test_dates.py::test_round_trip[{number}-{line}] PASSED in 0.01s" for line in range(lines - 2)]
    return "\n".join([f"collected {lines - 2} items", *passed, f"1 failed, {number} passed in 2.31s"])


def talk(*calls, group="g1", index=0, **fields):
    """An episode of `calls`, each a list of messages, a reply, and optionally the turn that its tokens go on from."""
    turns = [turn(reply, messages, parent=parent[0] if parent else None) for messages, reply, *parent in calls]
    return Episode(id=f"{group}.{index}", group=group, task="talk", example={}, turns=turns, reward=1.0, **fields)


def coding(group, index, turns=100, lines=400, **fields):
    """Turns 6 and 7 are a sub-agent's, and turn 11 tries again what turn 10 tried."""
    made, messages, parent = [], [SYSTEM, said("user", TASK)], None
    for number in range(turns):
        if number in (5, 6):
            asked = [said("system", "You review patches."), said("user", f"Is this right?\n{PATCH}")]
            later = [said("assistant", "It looks right."), said("user", "And the year 2000?")]
            text, prompt = ("It looks right.", asked) if number == 5 else ("It is a leap year.", asked + later)
            made.append(turn(text, prompt, player="reviewer", parent=5 if number == 6 else None))
            continue
        reasoning, text, name, arguments = MOVES[number % len(MOVES)]
        function = {"name": name, "arguments": json.dumps(arguments)}
        written = f"<think>{reasoning}</think>{text}<tool_call>{json.dumps({'name': name, 'arguments': arguments})}"
        calls = [{"id": f"call_{number}", "type": "function", "function": function}]
        made.append(reply := turn(written + "</tool_call>", messages, parent=parent, reasoning=reasoning))
        reply.text, reply.tool_calls = text, calls
        if number != 9:
            answered = said("assistant", text) | {"reasoning_content": reasoning, "tool_calls": calls}
            messages = [*messages, answered, said("tool", result(number, lines)) | {"name": name}]
            parent = number
    fields = {"reward": 0.9, "rewards": {"tests": 1.0, "length": -0.1}, "example": {"issue": TASK}} | fields
    timeline = [Span("environment", BEGAN, BEGAN + 412)]
    return Episode(id=f"{group}.{index}", group=group, task="code", turns=made, timeline=timeline, **fields)


def read(path):
    [run] = open_runs([path])
    run.curves.catch_up()
    run.index.catch_up()
    return run


def answer(run, question, **query):
    """As the page gets it."""
    return json.loads(to_json(run.pages.answer(question, {name: str(value) for name, value in query.items()})))


def listed(run, **query):
    page = answer(run, "episodes", **query)
    rows = page["rows"]
    while page["next"]:
        page = answer(run, "episodes", **query, after_reward=page["next"][0], after_number=page["next"][1])
        rows += page["rows"]
    return rows


def ids(run, **query):
    return [row["id"] for row in listed(run, **query)]


def shown(run, episode, **query):
    return answer(run, "episode", id=episode, **query)["episode"]


def tokens_of(run, episode):
    return answer(run, "tokens", id=episode)["tokens"]
