"""What a CUDA graph is to a GPU: a decoding pass, recorded once and replayed as a flat list of calls on fixed buffers.

A pass streams all the weights through the processor's caches, so the Python between its products runs from cold
memory. That takes as long as the products do, compiled or not. A replay leaves out the modules, the views and the
allocations.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rollwright.sampler.cpu_kernels import KERNELS, Bound
from rollwright.sampler.cpu_small_ops import SMALL_OPERATIONS
from rollwright.sampler.paged import NotCaptured

# For these, `torch.NAME` takes the operator's own arguments and an `out`.
_TAKE_OUT = {"add", "sub", "mul", "div", "neg", "pow", "rsqrt", "exp", "sigmoid", "tanh", "mean", "cat", "mm", "bmm"}
_BINDERS = KERNELS | SMALL_OPERATIONS
_ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty"}
_WAITS = "the pass depends on values that it reads back"


@dataclass(frozen=True, eq=False)
class _Allocation:
    nbytes: int


@dataclass(frozen=True)
class _View:
    """Stands for a tensor in memory that the pass allocated, so that recording keeps none of that alive."""

    allocation: _Allocation
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass
class _Recorded:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]
    """Those that it allocated. An operator that works in place has none."""

    @property
    def allocations(self) -> list[_Allocation]:
        leaves = tree_leaves((self.args, self.kwargs, self.outputs))
        return list(dict.fromkeys(leaf.allocation for leaf in leaves if isinstance(leaf, _View)))


class CpuGraphs:
    """A `Capture`. Its graphs share their buffers, which is safe because a pass leaves nothing in them."""

    def __init__(self) -> None:
        self._buffers: defaultdict[int, list[UntypedStorage]] = defaultdict(list)
        """By their size in bytes."""

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        with _ReadingWatch() as watch, _Recorder() as recorder:
            run()
        if watch.has_read or recorder.obstacle:
            raise NotCaptured(recorder.obstacle or _WAITS)
        steps = [step for call in self._on_buffers(recorder.calls) for step in _bind(call)]

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _on_buffers(self, calls: list[_Recorded]) -> Iterator[_Recorded]:
        """Moves what the pass allocated into buffers. Each is used again as soon as its tensor is dead."""
        last_use = {allocation: call for call in calls for allocation in call.allocations}
        free = defaultdict(list, {size: list(buffers) for size, buffers in self._buffers.items()})
        placed: dict[_Allocation, UntypedStorage] = {}

        def tensor_of(view: _View) -> Tensor:
            return torch.empty(0, dtype=view.dtype).set_(placed[view.allocation], view.offset, view.shape, view.strides)

        for call in calls:
            for allocation in dict.fromkeys(view.allocation for view in call.outputs):
                size = 1 << max(allocation.nbytes - 1, 63).bit_length()
                if not free[size]:
                    self._buffers[size].append(UntypedStorage(size))
                    free[size].append(self._buffers[size][-1])
                placed[allocation] = free[size].pop()
            if call.operator.overloadpacket.__name__ not in _ONLY_ALLOCATE:
                yield _Recorded(call.operator, *tree_map_only(_View, tensor_of, (call.args, call.kwargs, call.outputs)))
            for allocation in call.allocations:
                if last_use[allocation] is call:
                    buffer = placed.pop(allocation)
                    free[buffer.nbytes()].append(buffer)


def _storage(tensor: Tensor) -> UntypedStorage:
    """torch gives the same object for all views of it."""
    return tensor.untyped_storage()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Recorder(TorchDispatchMode):
    """Notes each operator that computes something. Views need no replay, since they stay views of the same buffers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocations: WeakKeyDictionary[UntypedStorage, _Allocation] = WeakKeyDictionary()
        self.calls: list[_Recorded] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        operator, kwargs = func, kwargs or {}
        with self:  # An operator that is made of others may read values back among them.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if _depends_on_values(operator, args):
            self.obstacle = _WAITS
        result = operator(*args, **kwargs)
        given = set(map(_storage, _tensors((args, kwargs))))
        outputs = _tensors(result)
        is_new = [_storage(output) not in given for output in outputs]
        if torch.Tag.inplace_view in operator.tags or any(is_new) != all(is_new or [False]):
            self.obstacle = self.obstacle or f"the pass calls {operator}"
        allocated = list(compress(outputs, is_new))
        self._allocations.update({storage: _Allocation(storage.nbytes()) for storage in map(_storage, allocated)})
        if allocated or operator._schema.is_mutable:
            self.calls.append(_Recorded(operator, *tree_map_only(Tensor, self._stand_in, (args, kwargs, allocated))))
        return result

    def _stand_in(self, tensor: Tensor) -> Tensor | _View:
        if not (allocation := self._allocations.get(_storage(tensor))):
            return tensor
        return _View(allocation, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def _depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether it returns a tensor's value, or a tensor whose shape depends on one."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _ReadingWatch(TorchFunctionMode):
    """On a CPU these read a tensor's memory with no operator, so the recorder would not see them."""

    has_read = False

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.has_read = True
        return function(*args, **kwargs or {})


def _bind(call: _Recorded) -> Bound:
    binder = None if call.kwargs else _BINDERS.get(call.operator)
    return (binder and binder(call.outputs[0], *call.args)) or [_bind_to_torch(call)]


def _bind_to_torch(call: _Recorded) -> Callable[[], object]:
    operator, args, kwargs, outputs = call.operator, call.args, call.kwargs, call.outputs
    name = operator.overloadpacket.__name__
    if not outputs:
        return partial(getattr(Tensor, name) if name in ("copy_", "index_copy_") else operator, *args, **kwargs)
    if name in ("clone", "_to_copy"):
        return partial(outputs[0].copy_, args[0])
    if name in _TAKE_OUT and operator.namespace == "aten":
        return partial(getattr(torch, name), *args, **kwargs, out=outputs[0])

    def compute_and_copy() -> None:
        results = operator(*args, **kwargs)
        for output, result in zip(
            outputs, [results] if isinstance(results, Tensor) else _tensors(results), strict=True
        ):
            output.copy_(result)

    return compute_and_copy
