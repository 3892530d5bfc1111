import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwright.types.errors import RunError
from rollwright.weights.store import FolderWeightStore, WeightStoreSpec
from rollwright.weights.sync import Publisher, Subscriber, Superseded
from weights.stores import MemoryWeightStore, bits, weights

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8, torch.float8_e4m3fn]


@st.composite
def any_tensor(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 9), max_size=3))
    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        data = draw(st.binary(min_size=tensor.nbytes, max_size=tensor.nbytes))
        tensor = torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape)
    return tensor


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), any_tensor()), min_size=1, max_size=3),
    st.sampled_from([16, 112, 4096]),
)
def test_any_bits_in_any_layout_come_back(versions, bucket_bytes):
    weight_store = MemoryWeightStore()
    publisher, follower = Publisher(weight_store, bucket_bytes=bucket_bytes), Subscriber(weight_store)
    for version, tensors in enumerate(versions):
        publisher.publish(version, tensors.items())
        assert bits(follower.pull(version, 60)) == bits(Subscriber(weight_store).pull(version, 60)) == bits(tensors)


@pytest.mark.parametrize("dtype, integer", [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
def test_deltas_keep_nan_payloads_and_the_sign_of_zero(dtype, integer):
    weight_store, tensor = MemoryWeightStore(), torch.zeros(60, 50, dtype=dtype)
    publisher, subscriber = Publisher(weight_store), Subscriber(weight_store)
    infinity = int(torch.tensor(torch.inf, dtype=dtype).view(integer))
    for version, pattern in enumerate([0, torch.iinfo(integer).min, infinity, infinity + 1, infinity + 2, -1, 0]):
        tensor.view(integer)[3, 7] = pattern
        written = publisher.publish(version, [("transposed", tensor.T)])
        assert torch.equal(subscriber.pull(version, 60)["transposed"].view(integer), tensor.view(integer).T)
        assert version in (0, 6) or written < tensor.nbytes / 4


def test_a_follower_pulls_deltas_and_a_late_joiner_less_than_two_copies():
    weight_store = MemoryWeightStore()
    publisher, follower = Publisher(weight_store, bucket_bytes=1 << 20), Subscriber(weight_store)
    large = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    for version in range(40):
        large[version::100] *= 1.02
        publisher.publish(version, [("large", large)])
        before, late = follower.bytes_pulled, Subscriber(weight_store)
        for subscriber in (follower, late):
            assert torch.equal(subscriber.pull(version, 60)["large"], large)
        assert not version or follower.bytes_pulled - before < large.nbytes / 20
        assert large.nbytes < late.bytes_pulled < 2 * large.nbytes
    assert 3 * large.nbytes < publisher.bytes_written < 5 * large.nbytes  # Versions 0, 17 and 34 are whole.


@pytest.mark.parametrize("changed", [0.0, 0.01, 0.2, 0.45, 0.8, 1.0])
def test_storage_and_writes_are_bounded_however_much_changes(changed):
    weight_store, generator = MemoryWeightStore(), torch.Generator().manual_seed(0)
    publisher, tensor = Publisher(weight_store, bucket_bytes=1 << 16), torch.zeros(1 << 17, dtype=torch.uint8)
    for version in range(24):
        noise = tensor.view(-1, 1024)[:, : round(1024 * changed) if version else None]
        noise.copy_(torch.randint(256, noise.shape, generator=generator))
        written = publisher.publish(version, [("noise", tensor)])
        assert written < (1.01 if changed in (0.8, 1.0) else 1.5) * tensor.nbytes
        assert sum(map(len, weight_store.objects.values())) < 5 * tensor.nbytes
        assert max(map(len, weight_store.objects.values())) <= 1 << 16
    assert torch.equal(Subscriber(weight_store).pull(23, 60)["noise"], tensor)


def test_byte_counts_are_those_that_the_weight_store_saw():
    weight_store = MemoryWeightStore()
    publisher, subscriber = Publisher(weight_store, bucket_bytes=1024), Subscriber(weight_store)
    publisher.publish(0, weights(0).items())
    subscriber.pull(0, 60)
    assert publisher.bytes_written == subscriber.bytes_pulled == sum(map(len, weight_store.objects.values()))


def test_tensors_are_written_as_they_come_and_may_share_a_buffer():
    weight_store, buffer, stored = MemoryWeightStore(), torch.zeros(256), []

    def gathered():
        for index in range(4):
            stored.append(len(weight_store.objects))
            yield str(index), buffer.fill_(index)

    Publisher(weight_store, bucket_bytes=1024).publish(0, gathered())
    assert stored == [1, 2, 3, 4]
    assert bits(Subscriber(weight_store).pull(0, 60)) == bits({str(n): torch.full([256], float(n)) for n in range(4)})


@pytest.mark.parametrize("stride", [2, 5, 19])
def test_a_subscriber_may_skip_versions_and_go_back(stride):
    weight_store = MemoryWeightStore()
    publisher, subscriber = Publisher(weight_store, bucket_bytes=2048), Subscriber(weight_store)
    for version in range(40):
        publisher.publish(version, weights(version).items())
        if version and version % stride == 0:
            for wanted in (version, version - 2):
                assert bits(subscriber.pull(wanted, 60)) == bits(weights(wanted))


def test_pulled_tensors_belong_to_the_caller():
    weight_store = MemoryWeightStore()
    publisher, subscriber = Publisher(weight_store), Subscriber(weight_store)
    for version in range(3):
        publisher.publish(version, weights(version).items())
    first, second = subscriber.pull(0, 60), subscriber.pull(1, 60)
    second["norm0"].zero_()
    assert bits(subscriber.pull(2, 60)) == bits(weights(2))
    assert bits(first) == bits(weights(0))


@pytest.mark.parametrize("version", [0, 3])
def test_a_pruned_or_skipped_version_names_the_newest(version):
    weight_store = MemoryWeightStore()
    publisher = Publisher(weight_store)
    for published in (0, 1, 2, 10):
        publisher.publish(published, weights(published).items())
    with pytest.raises(Superseded, match="reached version 10") as caught:
        Subscriber(weight_store).pull(version, 60)
    assert pickle.loads(pickle.dumps(caught.value)).newest == 10


def test_a_pull_waits_until_every_part_is_whole():
    weight_store, asked = MemoryWeightStore(), Event()
    first, second, empty = (Publisher(weight_store, part, 3, learner_id="one") for part in range(3))
    first.publish(0, weights(0, part=0).items())
    empty.publish(0, [])
    with pytest.raises(RunError, match="waiting for the learner to publish part 1"):
        Subscriber(weight_store).pull(0, 0)
    weight_store.before = lambda _action, name: name.endswith(".1.version-0") and asked.set()
    with ThreadPoolExecutor() as threads:
        pull = threads.submit(Subscriber(weight_store).pull, 0, 60)
        assert asked.wait(60)
        second.publish(0, weights(0, part=1).items())
        assert bits(pull.result()) == bits(weights(0, part=0) | weights(0, part=1))


def test_misuse_is_refused():
    weight_store = MemoryWeightStore()
    for options in ({"parts": 2}, {"learner_id": "a.b"}, {"part": 1}, {"bucket_bytes": 10}, {"keep": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Publisher(weight_store, **options)
    for publisher in [Publisher(weight_store, part, 2, learner_id="one") for part in range(2)]:
        publisher.publish(1, weights(1).items())
    with pytest.raises(ValueError, match="cannot follow 1"):
        publisher.publish(1, [])
    with pytest.raises(RunError, match="has matrix0 twice"):
        Subscriber(weight_store).pull(1, 60)
    with pytest.raises(RunError, match="used before"):
        Publisher(weight_store, 1, 2, learner_id="one")


def test_a_folder_carries_versions_and_keeps_files_that_are_not_ours(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    spec = pickle.loads(pickle.dumps(WeightStoreSpec("folder", str(tmp_path))))
    publisher, subscriber = Publisher(spec.open(), bucket_bytes=1024), Subscriber(spec.open())
    for version in range(6):
        publisher.publish(version, weights(version).items())
        assert bits(subscriber.pull(version, 60)) == bits(weights(version))
    Publisher(spec.open())
    assert FolderWeightStore(tmp_path).list() == ["notes.txt", "weights-head"]


def test_opening_a_weight_store_imports_neither_torch_nor_ray(tmp_path):
    script = (
        "import sys; from rollwright.weights.store import WeightStoreSpec\n"
        "WeightStoreSpec('folder', sys.argv[1]).open()\n"
        "sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=120).returncode == 0
