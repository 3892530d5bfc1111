import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count, permutations

import pytest

from rollwright.types.errors import RunError
from rollwright.weights import sync as subscribing
from rollwright.weights.store import FolderWeightStore
from rollwright.weights.sync import Publisher, Subscriber, Superseded
from weights.stores import Killed, MemoryWeightStore, bits, weights

DAMAGE = {
    "first bit": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "last bit": lambda data: data[:-1] + bytes([data[-1] ^ 128]),
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "missing": lambda data: None,
}


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(subscribing, "_RETRY_PAUSES", (0, 0))


def learner(weight_store, learner_id, parts=2, **options):
    return [
        Publisher(weight_store, part, parts, learner_id=learner_id, bucket_bytes=2048, **options)
        for part in range(parts)
    ]


def publish(publishers, version, seed=0):
    for part, publisher in enumerate(publishers):
        publisher.publish(version, weights(version, seed, part).items())


def expected(version, seed=0, parts=2):
    return {name: value for part in range(parts) for name, value in bits(weights(version, seed, part)).items()}


def holding(weight_store, version):
    subscriber = Subscriber(weight_store)
    subscriber.pull(version, 60)
    return subscriber


def whole_now(subscriber, version):
    """The version's bits, or None if it would have to be waited for."""
    try:
        subscriber.pull(version, 0)
    except RunError as error:
        if "while reading" not in str(error):
            return None
    return bits(subscriber.pull(version, 60))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("held", [None, 0])
def test_damage_to_anything_that_a_pull_reads_is_refused_and_can_be_mended(damage, held):
    weight_store, read = MemoryWeightStore(), set()
    publishers = learner(weight_store, "one")
    for version in range(3):
        publish(publishers, version)

    def subscriber():
        return Subscriber(weight_store) if held is None else holding(weight_store, held)

    probe = subscriber()
    weight_store.before = lambda _action, name: read.add(name)
    probe.pull(2, 60)
    assert len(read) > 10
    for name in sorted(read):
        reader, good = subscriber(), weight_store.objects[name]
        weight_store.objects[name] = DAMAGE[damage](good)
        looks_unfinished = damage == "missing" and ("version" in name or "head" in name)
        with pytest.raises(RunError, match="waiting for" if looks_unfinished else name):
            reader.pull(2, 0 if looks_unfinished else 60)
        weight_store.objects[name], before = good, reader.bytes_pulled
        assert bits(reader.pull(2, 60)) == expected(2)
        assert reader.bytes_pulled - before < (probe.bytes_pulled + 1 if held is None else 5000)


def test_a_manifest_under_another_name_is_refused():
    weight_store = MemoryWeightStore()
    publishers = learner(weight_store, "one")
    publish(publishers, 0)
    publish(publishers, 1)
    weight_store.objects["weights.one.1.version-1"] = weight_store.objects["weights.one.1.version-0"]
    with pytest.raises(RunError, match="checksum"):
        Subscriber(weight_store).pull(1, 60)


def test_a_read_that_fails_once_is_tried_again():
    weight_store, failed = MemoryWeightStore(), set()
    publish(learner(weight_store, "one", parts=1), 0)

    def stale(_action, name):
        if name not in failed:
            failed.add(name)
            raise OSError("Stale file handle")

    weight_store.before = stale
    assert bits(Subscriber(weight_store).pull(0, 60)) == expected(0, parts=1)
    assert failed == set(weight_store.objects)


@pytest.mark.parametrize("parts_after", [1, 2, 3])
def test_a_learner_killed_at_any_write_leaves_whole_versions_and_can_start_again(parts_after):
    for number in count():
        weight_store = MemoryWeightStore()
        subscriber = Subscriber(weight_store)
        weight_store.fail_at_write(number, Killed())
        with suppress(Killed):
            publishers = learner(weight_store, "one", keep=2)
            for version in range(3):
                publish(publishers, version)
            break
        for version in range(3):
            listed = all(f"weights.one.{part}.version-{version}" in weight_store.objects for part in range(2))
            assert whole_now(subscriber, version) == (expected(version) if listed else None)
        publish(learner(weight_store, "two", parts_after), 1, seed=1)
        assert bits(subscriber.pull(1, 60)) == expected(1, seed=1, parts=parts_after)
        assert not weight_store.list("weights.one")
    assert number > 20


def test_a_publish_that_failed_at_any_write_can_be_followed_by_other_bits():
    for number in count():
        weight_store = MemoryWeightStore()
        (publisher,) = learner(weight_store, "one", parts=1, keep=1)
        publish([publisher], 0)
        subscriber = holding(weight_store, 0)
        weight_store.fail_at_write(number, OSError("No space left on device"))
        try:
            publish([publisher], 1)
            break
        except RunError as error:
            assert "No space left" in str(error)
        publish([publisher], 2)
        assert bits(subscriber.pull(2, 60)) == bits(Subscriber(weight_store).pull(2, 60)) == expected(2, parts=1)
    assert number > 3


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_parts_of_two_learners_are_never_mixed_whichever_starts_first(order):
    weight_store = MemoryWeightStore()
    old = learner(weight_store, "old", parts=3)
    publish(old, 5)
    subscriber = holding(weight_store, 5)
    for part in order:
        assert whole_now(subscriber, 5) in (None, expected(5, parts=3))
        Publisher(weight_store, part, 3, learner_id="new").publish(5, weights(5, 1, part).items())
    publish(old, 6)  # The old learner was only cut off, and goes on.
    assert whole_now(subscriber, 5) == expected(5, seed=1, parts=3)
    assert whole_now(subscriber, 6) is None


@pytest.mark.parametrize("event", ["two more versions", "twenty more versions", "a restart"])
def test_what_happens_during_a_pull_never_tears_it(event, monkeypatch):
    monkeypatch.setattr(subscribing, "_THREADS", 1)
    for number in range(1, 9):  # After the head come two manifests and six buckets.
        weight_store, reads = MemoryWeightStore(), count()
        publishers = learner(weight_store, "one")
        publish(publishers, 0)

        def interrupt(action, _name, weight_store=weight_store, reads=reads, publishers=publishers, number=number):
            if action != "get" or next(reads) != number:
                return
            if event == "a restart":
                publish(learner(weight_store, "two", parts=1), 0, seed=1)
            else:
                for version in range(1, 3 if event == "two more versions" else 21):
                    publish(publishers, version)

        weight_store.before = interrupt
        if event == "twenty more versions":
            with pytest.raises(Superseded):
                Subscriber(weight_store).pull(0, 60)
        else:
            wanted = expected(0, seed=1, parts=1) if event == "a restart" else expected(0)
            assert bits(Subscriber(weight_store).pull(0, 60)) == wanted


def test_a_process_killed_inside_a_write_leaves_the_old_bytes(tmp_path):
    FolderWeightStore(tmp_path).put("name", b"old")
    script = (
        "import resource, signal, sys; from rollwright.weights.store import FolderWeightStore\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); FolderWeightStore(sys.argv[1]).put('name', bytes(1000))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=120).returncode == -signal.SIGXFSZ
    weight_store = FolderWeightStore(tmp_path)
    assert (weight_store.list(), weight_store.get("name")) == (["name"], b"old")
    (torn,) = tmp_path.glob(".*")
    os.utime(torn, (0, 0))
    FolderWeightStore(tmp_path)
    assert os.listdir(tmp_path) == ["name"]
