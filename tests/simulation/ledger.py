"""A journal as a user would read it, with none of the code that resumes a run. It refuses entries out of order."""

from collections import defaultdict

from rollwright.store.entries import Kind
from rollwright.types.values import derive_seed


class Ledger:
    def __init__(self, entries):
        self.entries = list(entries)
        self.episodes, self.groups = {}, defaultdict(list)
        self.batches, self.steps, self.evaluations = [], [], []
        # Where in the journal each episode was written, and each group was settled, dropped or put in a batch.
        self.written, self.settled, self.dropped, self.batched = {}, {}, {}, {}
        self.filtered, self.grown = set(), {}
        for index, (kind, entry) in enumerate(self.entries):
            if kind in (Kind.TRAIN_EPISODE, Kind.EVAL_EPISODE):
                assert entry["group"] not in self.settled, f"{entry['id']} is journalled after its group"
                self._add(entry, index)
            elif kind is Kind.GROUP:
                self._settle(entry, index)
            elif kind is Kind.GROWTH:
                assert entry["id"] not in self.settled, f"{entry['id']} grows after it was scored"
                self.grown[entry["id"]] = entry["size"]
            elif kind is Kind.BATCH:
                assert entry["step"] - 1 == len(self.batches) == len(self.steps), "a batch is out of order"
                for group in entry["groups"]:
                    assert group in self.settled and group not in self.dropped, f"{group} cannot be trained on"
                    assert self.batched.setdefault(group, index) == index, f"{group} is in two batches"
                self.batches.append(entry | {"index": index})
            elif kind is Kind.STEP:
                self.steps.append(entry | {"index": index})
                assert entry["metrics"]["step"] == len(self.steps) == len(self.batches), "a step is out of order"
            elif kind is Kind.EVALUATION:
                self.evaluations.append(entry["metrics"])

    def used(self, groups):
        """The episodes that ended and were kept, failures too."""
        return [episode for group in groups for episode in self.groups[group] if episode["status"] != "cancelled"]

    def trained(self, batch):
        scored = [[e for e in self.groups[group] if e["reward"] is not None] for group in batch["groups"]]
        return [episode for group in scored for episode in sorted(group, key=lambda episode: episode["id"])]

    def teaches(self, group):
        """Whether it shows that its task works."""
        return any(e["reward"] is not None and e["status"] != "failed" for e in self.groups.get(group, ()))

    def weights(self):
        """What each version must be."""
        chain = [0]
        for batch in self.batches:
            train_episodes = (f"{episode['id']}={episode['reward']}" for episode in self.trained(batch))
            chain.append(derive_seed(chain[-1], f"{batch['lr']:.9e}", *train_episodes))
        return chain

    def _add(self, entry, index):
        assert entry["id"] not in self.episodes, f"{entry['id']} is journalled twice"
        assert entry["group"] not in self.dropped, f"{entry['id']} is journalled after its group was dropped"
        episode = self.episodes[entry["id"]] = dict(entry)
        self.groups[entry["group"]].append(episode)
        self.written[entry["id"]] = index

    def _settle(self, entry, index):
        group = entry["id"]
        assert group not in self.dropped and group not in self.batched, f"{group} is settled after its end"
        for episode in entry["unplayed"]:
            self._add(episode, index)
        for score in entry["scores"]:
            self.episodes[score["id"]].update(score)
        if any(score["status"] == "filtered" for score in entry["scores"]):
            assert entry["dropped"] and group not in self.settled, f"{group} is filtered, and kept"
            self.filtered.add(group)
        book = self.dropped if entry["dropped"] else self.settled
        # An evaluation's failures get their last reward at its end.
        again = not is_training(group) and any(score["cause"] for score in entry["scores"])
        assert book.setdefault(group, index) == index or again, f"{group} is scored twice"


def versions(episode):
    return [version for turn in episode["turns"] for version in turn["versions"]]


def is_training(group):
    return not group.startswith("eval")
