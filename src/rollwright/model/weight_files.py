"""Writes weights as safetensors files of whole tensors, on any number of ranks, and rounds them on the way.

The ranks take turns. In a turn each gathers the tensors of one file and writes it, so none holds the whole model.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.core_model_loading import revert_weight_conversion

from rollwright.model.parallelize import ProcessGroup, layers_of, local
from rollwright.model.unused_weights import UnusedWeights
from rollwright.types.errors import RunError
from rollwright.utils.files import sync, write_failure

INDEX_FILE = "model.safetensors.index.json"
# Tensors on a GPU pass through the host's memory one file at a time.
_MODEL_FILE_BYTES = 5 * 10**9
# Small enough for the temporary tensors of rounding to stay in the processor's cache.
_CHUNK_VALUES = 1 << 18

Tensors = dict[str, Tensor]
Collect = Callable[[str, int], Tensor | None]
"""Given a tensor's name and a rank, returns the whole tensor on that rank. All ranks must call it."""


@contextmanager
def reported(path: Path) -> Iterator[None]:
    """Turns a failed write into an error for the user."""
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception with the text of Rust's error.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise write_failure(path, error) from error
        raise


@dataclass(frozen=True)
class SharedFolder:
    """A folder that all ranks fill."""

    path: Path
    process_group: ProcessGroup
    final_path: Path | None = None
    """What errors call it, if it will be renamed."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        """If a write fails on one rank, all raise."""
        with self.process_group.together(), reported(self.final_path or self.path):
            yield

    def write_files(
        self, files: Mapping[str, list[str]], collect: Collect, convert: Callable[[Tensors], Tensors] = dict
    ) -> dict[str, dict[str, int]]:
        """`files` has the names of each file's tensors. Returns, for each file, the bytes of each tensor in it."""
        written = {}
        for file, tensors in files_in_turns(files, collect, self.process_group):
            with self.writing():
                if file:
                    written[file] = _write_file(self.path / file, convert(tensors))
            tensors.clear()
        return {file: sizes for theirs in self.process_group.gather(written) for file, sizes in theirs.items()}


def _write_file(path: Path, tensors: Tensors) -> dict[str, int]:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    sync(path)  # Each rank syncs its own files, since the leader may be on another machine.
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def files_in_turns(
    files: Mapping[str, list[str]], collect: Collect, process_group: ProcessGroup
) -> Iterator[tuple[str | None, Tensors]]:
    """For each turn, this rank's file and its tensors. In the last turn a rank may have none."""
    file_names = list(files)
    for start in range(0, len(file_names), process_group.size):
        own: tuple[str | None, Tensors] = None, {}
        for owner, file in enumerate(file_names[start : start + process_group.size]):
            tensors = _collect_all(files[file], collect, owner)
            if owner == process_group.rank:
                own = file, tensors
        yield own


def _collect_all(names: list[str], collect: Collect, owner: int) -> Tensors:
    return {name: whole for name in names if (whole := collect(name, owner)) is not None}


def collector(tensors: Tensors, process_group: ProcessGroup, rows_of: Callable[[Tensor], Tensor] = local) -> Collect:
    """For the weights and buffers of a model."""

    def collect(name: str, owner: int) -> Tensor | None:
        tensor = tensors[name]
        if process_group.size == 1 or not isinstance(tensor, torch.nn.Parameter):  # All ranks have a whole buffer.
            return tensor.detach()
        return process_group.collect(rows_of(tensor), len(tensor), owner)

    return collect


class Snapshot:
    """This rank's rows of tensors as they are now, for another thread to write while the model runs.

    Without `copy` they are views, and the tensors must not change until they are written.
    """

    def __init__(self, process_group: ProcessGroup, *, copy: bool) -> None:
        """The ranks gather over `process_group`, in the host's memory."""
        self.process_group, self._copy = process_group, copy
        self._rows = WeakIdKeyDictionary()

    def rows(self, tensor: Tensor) -> Tensor:
        """A tensor is copied once, however often it is asked for."""
        if tensor not in self._rows:
            self._rows[tensor] = local(tensor).to("cpu", copy=True) if self._copy else local(tensor)
        rows: Tensor = self._rows[tensor]
        return rows

    def collector(self, tensors: Tensors, lengths: Mapping[str, int] | None = None) -> Collect:
        """`lengths` has the whole number of rows of each tensor that is cut over the ranks: by default, the weights."""
        if lengths is None:
            weights = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.nn.Parameter)}
            lengths = {name: len(weight) for name, weight in weights.items() if weight.ndim}
        taken, process_group = {name: self.rows(tensor) for name, tensor in tensors.items()}, self.process_group

        def collect(name: str, owner: int) -> Tensor | None:
            rows = taken[name].cpu() if taken[name].is_cuda else taken[name]
            return process_group.collect(rows, lengths[name], owner) if name in lengths else rows

        return collect


def pack_files(groups: Iterable[Mapping[str, int]], max_bytes: int) -> list[list[str]]:
    """The names in each file. A group has some tensors' bytes by name, and stays together however large it is."""
    files: list[list[str]] = []
    size = 0
    for group in groups:
        if not files or size + sum(group.values()) > max_bytes:
            files.append([])
            size = 0
        files[-1].extend(group)
        size += sum(group.values())
    return files


def saved_tensors(module: Any) -> Tensors:
    """The live weights and buffers that belong in a model's files. A tied head appears once, as the embedding."""
    untied = dict(module.named_parameters()) | dict(module.named_buffers())
    ignored = module._keys_to_ignore_on_save or ()
    return {name: untied[name] for name in module.state_dict() if name in untied and name not in ignored}


def file_keys(module: Any) -> dict[str, str]:
    """The key in a model's files of each tensor that transformers saves unchanged, or only renamed."""
    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in saved_tensors(module).items()}
    keys = {id(tensor): key for key, tensor in revert_weight_conversion(module, dict(blanks)).items()}
    return {name: keys[id(blank)] for name, blank in blanks.items() if id(blank) in keys}


def _names_by_file(module: Any, process_group: ProcessGroup) -> list[list[str]]:
    """A layer stays together, as transformers may fuse or split its weights to save them."""
    layers = layers_of(module)
    groups: dict[str, dict[str, int]] = {}
    for name, tensor in saved_tensors(module).items():
        block = next((layer for layer in layers if name.startswith(f"{layer}.")), name.rpartition(".")[0])
        groups.setdefault(block, {})[name] = tensor.nbytes
    # Several ranks write one layer to a file, since gathering it takes memory on the device.
    return pack_files(groups.values(), _MODEL_FILE_BYTES if process_group.size == 1 else 0)


def _file_names(count: int) -> list[str]:
    if count == 1:
        return ["model.safetensors"]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


class WeightWriter:
    """Writes a model's weights with the names and the layout of the published model."""

    def __init__(self, module: Any, process_group: ProcessGroup, rows_of: Callable[[Tensor], Tensor] = local) -> None:
        self._module = module
        self.tensors = saved_tensors(module)
        self.files = _names_by_file(module, process_group)
        self.collect = collector(self.tensors, process_group, rows_of)

    def write(self, folder: SharedFolder, source: str, convert: Callable[[Tensors], Tensors] = dict) -> None:
        """`convert` is given the whole tensors of one file, by the names that they have in the module."""
        with folder.writing():
            unused = UnusedWeights(self._module, source)
        self._write(folder, unused, self.collect, convert)

    def prepare(self, folder: SharedFolder, source: str, snapshot: Snapshot) -> Callable[[], None]:
        """Returns the function that writes the weights as they are now. It reads none of the module's tensors."""
        with folder.writing():
            unused = UnusedWeights(self._module, source)
        return partial(self._write, folder, unused, snapshot.collector(self.tensors), dict)

    def _write(
        self, folder: SharedFolder, unused: UnusedWeights, collect: Collect, convert: Callable[[Tensors], Tensors]
    ) -> None:
        names = _file_names(len(self.files) + len(unused.files))
        written = folder.write_files(
            dict(zip(names, self.files, strict=False)),
            collect,
            lambda tensors: revert_weight_conversion(self._module, convert(tensors)),
        )
        with folder.writing():
            if not folder.process_group.leads:
                return
            for file, keys in zip(names[len(self.files) :], unused.files, strict=True):
                written[file] = _write_file(folder.path / file, {key: unused.read(key) for key in keys})
            if len(written) > 1:
                weight_map = {name: file for file, sizes in written.items() for name in sizes}
                total_size = sum(sum(sizes.values()) for sizes in written.values())
                index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
                (folder.path / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


class Rounding:
    """Rounds trained weights to 16 bits without losing what they learned.

    RL moves most weights by less than half the distance between two bf16 numbers, so rounding to the nearest would put
    them back where they began. Stochastic rounding is unbiased: the update survives on average over the weights.
    """

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """Tensors that transformers keeps in fp32 when it loads `module` in `dtype`, such as routers, stay in fp32."""
        self.dtype = dtype
        kept = list(module._keep_in_fp32_modules_strict or ()) if module else []
        if module and dtype == torch.float16:
            kept += module._keep_in_fp32_modules or ()
        self._kept = [re.compile(pattern.replace("*", ".*")) for pattern in kept]
        self._buffers = {name for name, _ in module.named_buffers()} if module else set()

    def as_loaded(self, name: str, tensor: Tensor) -> Tensor:
        """The values that a frozen weight has in a run of this precision."""
        return tensor.to(self._dtype_of(name, tensor)).to(tensor.dtype)

    def stochastic(self, name: str, tensor: Tensor) -> Tensor:
        """The name seeds it, so the result does not depend on the device or on the number of ranks."""
        tensor, dtype = tensor.detach(), self._dtype_of(name, tensor)
        if dtype in (tensor.dtype, torch.float32):
            return tensor.to(dtype)
        generator = torch.Generator().manual_seed(crc32(name.encode()))
        rounded = torch.empty(tensor.shape, dtype=dtype)
        chunks = tensor.reshape(-1).split(_CHUNK_VALUES)
        for chunk, target in zip(chunks, rounded.view(-1).split(_CHUNK_VALUES), strict=True):
            values = chunk.cpu().float()
            if (values.isfinite() & (values.abs() > torch.finfo(dtype).max)).any():
                raise RunError(f"{name} has values that are too large for {dtype}. Use bf16 or fp32.")
            target.copy_(_round(values, dtype, generator))
        return rounded

    def stochastic_all(self, tensors: Tensors) -> Tensors:
        return {name: self.stochastic(name, tensor) for name, tensor in tensors.items()}

    def as_sampled(self, tensors: Tensors) -> Tensors:
        """The values that a sampler has: matrices at the nearest value, and vectors as they are."""
        return {name: each.to(self._dtype_of(name, each)) if each.ndim > 1 else each for name, each in tensors.items()}

    def _dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point() or name in self._buffers:
            return tensor.dtype
        return torch.float32 if any(pattern.search(name) for pattern in self._kept) else self.dtype


def _round(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, with chances that make it their mean."""
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.full_like(error, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)
