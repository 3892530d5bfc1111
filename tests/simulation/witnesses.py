"""Parts whose every answer depends on all that they have seen, and checks of those answers against the journal."""

from collections import defaultdict
from statistics import fmean

from rollwright.algorithms import Selection
from rollwright.store.entries import Kind
from rollwright.types.memory import unpack_memory
from rollwright.types.values import derive_seed
from simulation.ledger import is_training


def digest(before, episodes):
    return derive_seed(before, repr([(e["id"], e["status"], e["reward"], e["example"]) for e in episodes]))


def _digest(before, episodes):
    return digest(before, [{key: getattr(e, key) for key in ("id", "status", "reward", "example")} for e in episodes])


class Presenter(Selection):
    seen = 0

    def present(self, example, rng):
        return example | {"seen": self.seen}

    def observe(self, index, episodes):
        self.seen = _digest(self.seen, episodes)


class Picker(Selection):
    state = 0

    def pick(self, examples, rng):
        self.state += 1
        return self.state % len(examples)

    def observe(self, index, episodes):
        self.state = _digest(self.state + index, episodes)


def fussy(episodes):
    return episodes[0].reward % 1 < 0.6


def remember(memory, episodes):
    memory["seen"] = _digest(memory.get("seen", 0), episodes)


def slot_of(group):
    return int(group[1:].partition("r")[0])


def _scored_groups(ledger):
    """For each place in the journal where a training group was scored, its scored episodes as they were then."""
    for index, (kind, entry) in enumerate(ledger.entries):
        if kind is Kind.GROUP and is_training(entry["id"]) and (not entry["dropped"] or entry["id"] in ledger.filtered):
            scored = [ledger.episodes[score["id"]] | score for score in entry["scores"] if score["reward"] is not None]
            if scored:
                yield index, scored


def parts_answer_as_if_never_interrupted(run, life):
    ledger, selection = life.after, life.settings.selection or []
    data = {task.name: task.train for task in run.scenario.data}
    scored, seen, state = dict(_scored_groups(ledger)), defaultdict(int), defaultdict(int)
    picks, examples, remembered, seen_at = {}, {}, defaultdict(int), []
    for index, (kind, entry) in enumerate(ledger.entries):
        seen_at.append(remembered)
        if kind is Kind.PICK:
            slot, task, key = entry["slot"], entry["task"], entry["key"]
            assert picks.setdefault(slot, entry) is entry, f"slot {slot} gets a second example"
            state[task] += 1
            assert Picker not in selection or key == state[task] % len(data[task]), f"slot {slot} has the wrong pick"
            example = data[task](key) if callable(data[task]) else data[task][key]
            examples[slot] = example | ({"seen": seen[task]} if Presenter in selection else {})
            run.counts["pick after a resume"] += index > len(life.before.entries) > 0
        elif kind is Kind.TRAIN_EPISODE and picks:
            assert entry["example"] == examples[slot_of(entry["group"])], f"{entry['id']} has the wrong example"
        elif episodes := scored.get(index):
            task, slot = episodes[0]["task"], slot_of(entry["id"])
            seen = seen | {task: digest(seen[task], episodes)}
            if finished := [episode for episode in episodes if episode["status"] != "failed"]:
                remembered = remembered | {task: digest(remembered[task], finished)}
            if picks:
                state[task] = digest(state[task] + picks[slot]["key"], episodes)
            if entry["dropped"]:
                del picks[slot], examples[slot]
        elif kind is Kind.MEMORY:
            assert unpack_memory(entry["snapshot"]).get("seen", 0) == remembered[entry["task"]], "wrong memory stored"
    _check_memories(run, life, [*seen_at, remembered])


def _check_memories(run, life, seen_at):
    remembering, at_start = {task.name for task in life.settings.tasks if task.memory}, {}
    step_ends = [0] + [step["index"] for step in life.after.steps]
    for _, written, kind, job in life.log:
        if kind == "play" and job.task in remembering:
            if not is_training(job.group):
                written = step_ends[int(job.group[4:].partition("-")[0])]
            expected = at_start.setdefault(job.group, seen_at[written][job.task])
            grown = job.group in life.before.groups and job.group in life.after.grown
            assert grown or unpack_memory(job.memory).get("seen", 0) == expected, f"{job.group} has the wrong memory"
            run.counts["memory read after a resume"] += bool(expected and life.before.entries)
    if life.ending == "finished":
        stored = {entry["task"]: entry["snapshot"] for kind, entry in life.after.entries if kind is Kind.MEMORY}
        final = {task: unpack_memory(snapshot).get("seen", 0) for task, snapshot in stored.items()}
        assert final == {task: seen_at[-1][task] for task in remembering}, "the final memory is not stored"


def filters_and_growth_are_obeyed_and_reported(run, life):
    ledger, scored = life.after, dict(_scored_groups(life.after))
    for index, episodes in scored.items():
        group = episodes[0]["group"]
        judged = life.settings.group_filter and any(episode["status"] != "failed" for episode in episodes)
        rejected = bool(judged) and episodes[0]["reward"] % 1 >= 0.6
        assert rejected == (group in ledger.filtered), f"the filter is not obeyed for {group}"
        run.counts["group filtered"] += rejected
        if group in ledger.grown:
            assert len(ledger.entries[index][1]["scores"]) == ledger.grown[group], f"{group} has not its new size"
            run.counts["group grown"] += 1
    seeds = {
        (slot_of(job.group), job.info.seed, job.group)
        for _, _, kind, job in life.log
        if kind == "play" and is_training(job.group)
    }
    for slot, seed, group in seeds:
        later = f"g{slot}r{int(group.partition('r')[2] or 0) + 1}"
        assert group not in ledger.filtered or (slot, seed, later) not in seeds, f"{later} has its slot's old seeds"
    start = 0
    for batch, step in zip(ledger.batches, ledger.steps, strict=False) if life.settings.group_filter else ():
        rejected = [
            scored[at]
            for group, at in ledger.dropped.items()
            if group in ledger.filtered and start <= at < step["index"]
        ]
        rewards = [episode["reward"] for episodes in [ledger.trained(batch), *rejected] for episode in episodes]
        assert step["metrics"]["filtered_groups"] == len(rejected), "filtered groups are miscounted"
        assert step["metrics"]["reward"] == (fmean(rewards) if rewards else None), "the filter biases `reward`"
        start = step["index"]


ALL = [parts_answer_as_if_never_interrupted, filters_and_growth_are_obeyed_and_reported]
