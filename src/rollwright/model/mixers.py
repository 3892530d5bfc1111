"""Finds a model's mixers, the modules that keep a convolution's or a recurrence's state, and has a plan run them."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, DynamicCache, LinearAttentionLayer

from rollwright.model.plan import current

# transformers' name for the cache depends on its version and on the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_DECODING_KERNEL = re.compile(r"_update$|^(torch_)?recurrent_")
_CHUNKED_KERNEL = re.compile(r"^(torch_chunk_gated_delta_rule|chunk_kimi_delta_attention|mamba2_chunk_scan)$")
_DEFAULT_CHUNK = 64
ANY_KERNEL = re.compile(r"^(causal_conv1d_(fn|update)|mamba2?_\w+(scan|update)|(torch_)?(chunk|recurrent)_\w+)$")


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def cache_name(module: torch.nn.Module) -> str | None:
    """The argument under which the module takes a cache."""
    return next((name for name in _CACHE_NAMES if name in _parameters(type(module).forward)), None)


def find_mixers(model: Any, call: Callable[[Cache], object]) -> list[torch.nn.Module]:
    """`call` runs the model on a cache. A mixer is the innermost module that is running when a state is written."""
    stack: list[torch.nn.Module] = []
    mixers: dict[torch.nn.Module, None] = {}

    class Watching(DynamicCache):
        def update_conv_state(self, *args: Any, **kwargs: Any) -> Tensor:
            mixers[stack[-1]] = None
            return super().update_conv_state(*args, **kwargs)

        def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Tensor:
            mixers[stack[-1]] = None
            return super().update_recurrent_state(*args, **kwargs)

    def leave(*_: Any) -> None:
        stack.pop()

    watching = Watching(config=model.config)
    if any(isinstance(layer, LinearAttentionLayer) for layer in watching.layers):
        with ExitStack() as hooks:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda entered, _: stack.append(entered)))
                hooks.enter_context(module.register_forward_hook(leave))
            call(watching)
    return list(mixers)


def plan_mixers(mixers: list[torch.nn.Module], config: Any, *, stepwise: bool) -> None:
    """From now on they run by the plan of the pass, if there is one."""
    new_cache = partial(_MixerCache, config.num_hidden_layers, getattr(config, "number_of_conv_states", 1), stepwise)
    for mixer in mixers:
        mixer.forward = partial(_planned_forward, mixer, new_cache)


def is_mixer(module: torch.nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _planned_forward


class _MixerCache(Cache):
    """The cache of one mixer, whatever its layer's index."""

    def __init__(self, layers: int, states: int, stepwise: bool, layer: LinearAttentionLayer | None) -> None:
        self.layer = layer or LinearAttentionLayer(states)
        self.stepwise = stepwise and layer is not None
        super().__init__(layers=[self.layer] * layers)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """The first Mamba's scan starts from zero whatever the cache holds, unless it is asked for every state."""
        return sys.maxsize if self.stepwise else 0

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        """transformers would write over the old state, which the backward pass needs."""
        last: Tensor = recurrent_states[-1] if isinstance(recurrent_states, list) else recurrent_states
        self.layer.recurrent_states[state_idx] = last
        self.layer.is_recurrent_states_initialized[state_idx] = True
        return last


def _planned_forward(
    mixer: torch.nn.Module, new_cache: Callable[[Any], _MixerCache], /, *args: Any, **kwargs: Any
) -> Any:
    forward = partial(type(mixer).forward, mixer)
    if not (running := current()):
        return forward(*args, **kwargs)
    names = _parameters(type(mixer).forward)
    options = dict(zip(names, args, strict=False)) | {k: v for k, v in kwargs.items() if k not in _CACHE_NAMES}
    hidden_states = options.pop(names[0])

    def step(inputs: Tensor, state: Any) -> tuple[Any, Any]:
        own = new_cache(state)
        decodes = own.stepwise or inputs.shape[1] == 1
        with differentiable_decoding(mixer) if decodes else nullcontext(), _fitted_chunks(mixer, inputs):
            return forward(inputs, **options | {str(cache_name(mixer)): own}), own.layer

    with _keeping_casts(hidden_states.device.type):
        outputs = running.plan.scan(running.next_index(), step, hidden_states[0])
    return tree_map_only(Tensor, lambda output: output[None], outputs)


@contextmanager
def _keeping_casts(device: str) -> Iterator[None]:
    """All waves share one 16-bit copy of each weight, where each would save its own for the backward pass."""
    dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    try:
        with torch.autocast(device, dtype, enabled=is_on, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()  # torch does so only when the outermost autocast ends.


@contextmanager
def differentiable_decoding(module: torch.nn.Module) -> Iterator[None]:
    """Lets gradients through the code with which transformers decodes.

    That code writes states in place, so autograd has to keep copies of what it saves. If fla or mamba_ssm is installed
    it also uses their decoding kernels, which have no gradient. The torch function that each wraps takes its place.
    """
    if not torch.is_grad_enabled():
        yield
        return
    with (
        kernels_replaced(module, _DECODING_KERNEL, inspect.unwrap),
        torch.autograd.graph.saved_tensors_hooks(_copy_unless_weight, lambda saved: saved),
    ):
        yield


def _fitted_chunks(mixer: torch.nn.Module, inputs: Tensor) -> AbstractContextManager[None]:
    """transformers' scans pad a sequence to whole chunks of 64 to 256 tokens, and most segments are far shorter.

    The kernels for a GPU take only some sizes, so there nothing changes.
    """
    length = inputs.shape[1]

    def fitted(kernel: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            chunks = math.ceil(length / (kwargs.get("chunk_size") or _DEFAULT_CHUNK))
            return kernel(*args, **kwargs | {"chunk_size": math.ceil(length / chunks)})

        return call

    return kernels_replaced(mixer, _CHUNKED_KERNEL, fitted) if inputs.is_cpu and length > 1 else nullcontext()


@contextmanager
def kernels_replaced(module: torch.nn.Module, pattern: re.Pattern[str], change: Callable[[Any], Any]) -> Iterator[None]:
    """A model's kernels are functions in the file that defines it."""
    names = vars(sys.modules[type(module).__module__])
    kernels = {name: item for name, item in names.items() if pattern.search(name)}
    names.update({name: change(kernel) for name, kernel in kernels.items()})
    try:
        yield
    finally:
        names.update(kernels)


def _copy_unless_weight(tensor: Tensor) -> Tensor:
    whole = tensor if tensor._base is None else tensor._base
    if whole.grad_fn and whole.grad_fn.name() == "ToCopyBackward0":  # autocast's copy, perhaps of a weight.
        whole = getattr(whole.grad_fn.next_functions[0][0], "variable", whole)
    is_weight = isinstance(whole, torch.nn.Parameter)
    return tensor.detach() if is_weight else tensor.detach().clone()
