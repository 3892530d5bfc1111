"""No rank ever holds the whole model."""

import sys
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from flat_reference import make_group, make_turn, train_episodes
from learner.process_groups import on_ranks
from rollwright.learner.checkpoint import load_learner, moment_files, save_learner
from rollwright.learner.hosting import own_share
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import OwnRows, ProcessGroup, parallelize
from rollwright.model.saving import save_model
from rollwright.model.weight_files import Snapshot, WeightWriter, files_in_turns
from tiny_models import VOCABULARY, tokenizer

QWEN3_32B = {
    "vocab_size": 151_936,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


class Tally(TorchDispatchMode):
    """Counts the bytes that the meta tensors which are made under it would take, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self.skeleton = False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # A sharded tensor comes back as its rows.
        result = operator(*arguments, **options or {})
        # A model is first built of empty meta tensors on any device, and those take nothing.
        if not (self.skeleton and operator.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.empty_like)):
            given = [leaf.untyped_storage() for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
                if not any(storage is other for other in given):
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def gigabytes(self):
        """The peak since the last call."""
        peak, self.peak = self.peak, self.held
        return round(peak / 1e9, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="The fake group stands in for gloo")
def test_one_of_32_ranks_holds_a_fraction_of_a_32b_model():
    config, process_group, peaks = Qwen3Config(**QWEN3_32B), ProcessGroup(0, 32), {}
    with torch.device("meta"):
        files = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    assert round(sum(weight.nbytes for weight in files.values()) / 1e9) == 66  # and twice that in fp32
    dist.init_process_group("fake", store=FakeStore(), rank=process_group.rank, world_size=process_group.size)
    try:
        with Tally() as tally:
            tally.skeleton = True
            with OwnRows(process_group) as rows:
                module = Qwen3ForCausalLM.from_pretrained(
                    None, config=config, state_dict=files, dtype=torch.float32, device_map="meta", use_kernels=False
                )
            tally.skeleton = False
            root = parallelize(module, rows, process_group, torch.device("cpu"), activation_checkpointing=False)
            policy_model = PolicyModel(
                module, config.vocab_size, torch.bfloat16, process_group=process_group, fsdp_root=root
            )
            peaks["loading"], peaks["loaded"] = tally.gigabytes(), tally.gigabytes()
            assert len(list(own_share(policy_model))) > 0
            peaks["publishing"] = tally.gigabytes()
            writer = WeightWriter(module, process_group)
            files = {str(number): names for number, names in enumerate(writer.files)}
            for _, tensors in files_in_turns(files, writer.collect, process_group):
                tensors.clear()
            peaks["saving"] = tally.gigabytes()
            learner = Learner(policy_model, compile=False)
            learner.optimizer.restore(
                (
                    (f"{name}/{kind}", torch.zeros(()).expand(weight.shape))
                    for name, weight in policy_model.trainable().items()
                    for kind in ("exp_avg", "exp_avg_sq")
                ),
                {},
            )
            tally.gigabytes()
            peaks["with moments"] = tally.gigabytes()
            moments, collect = moment_files(learner, Snapshot(process_group, copy=False))
            for _, tensors in files_in_turns(moments, collect, process_group):
                tensors.clear()
            peaks["checkpointing"] = tally.gigabytes()
    finally:
        dist.destroy_process_group()
    print(peaks)
    written = [name for names in (files | moments).values() for name in names]
    assert round(sum(writer.tensors[name.partition("/")[0]].nbytes for name in written) / 1e9) == 393
    assert peaks["loaded"] == 4.1 and peaks["with moments"] == 12.3
    assert peaks["checkpointing"] == 15.5  # A file holds whole tensors, and one moment of the embedding has 3.1 GB.
    assert peaks["loading"] < 14 and peaks["publishing"] < 7 and peaks["saving"] < 8


def private_bytes():
    """Pages that are mapped from the model's files are the system's cache, which all ranks share."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


@contextmanager
def watching(peaks, name, base):
    done, seen = threading.Event(), [private_bytes()]

    def watch():
        while not done.wait(0.01):
            seen.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    peaks[name] = max(*seen, private_bytes()) - base


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc")
def test_measured_peaks_of_six_ranks_stay_below_the_size_of_the_weights(tiny, tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 8}
    config = AutoConfig.for_model("llama", vocab_size=len(VOCABULARY), **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(0.01)
    whole, folder, small = 4 * model.num_parameters(), str(tmp_path / "base"), tiny()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    group = make_group([[make_turn([3], [4])], [make_turn([5], [6])]], [1.0, 0.0])

    def life(process_group, source, out):
        base, peaks = private_bytes(), {}
        with watching(peaks, "loading", base):
            learner = Learner(load_policy_model(source, process_group=process_group, precision="fp32"))
        with watching(peaks, "publishing", base):
            list(own_share(learner.policy_model))
        with watching(peaks, "saving", base):
            save_model(learner.policy_model, source, out / "model", out / "adapter")
        with watching(peaks, "checkpointing", base):
            save_learner(learner, source, out / "checkpoint")
            load_learner(learner, out / "checkpoint")
        with watching(peaks, "a pass", base):
            learner.add(train_episodes(group))
            learner.work()
        return peaks

    def work(process_group):
        import ctypes

        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: what is freed goes back to the system.
        life(process_group, small, tmp_path / "small")  # Loads every library.
        return life(process_group, folder, tmp_path / "large")

    ranks = on_ranks(6, work)
    shares = {name: round(max(peaks[name] for peaks in ranks) / whole, 2) for name in ranks[0]}
    print(f"Of {whole / 1e6:.0f} MB:", shares)
    assert all(1 / 7 < share < 0.7 for share in shares.values()), shares
