"""The kernel's machine code. Each launch goes through Triton as far as a compiled kernel, for a card that is absent."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from paged_cases import Case, decoding
from rollwright.sampler.triton_attention import paged_attention

# What a program may have on consumer cards, which compile as sm_80 does. An A100 has 163 KB and an H100 227 KB.
SHARED_BYTES = 99 * 1024
DECODING, PROMPT = decoding(3), ((3, 5),)
QWEN = Case(DECODING, heads=32, key_heads=8, size=128)


@pytest.fixture
def compile_for(monkeypatch):
    """Gives the kernels that a call would launch."""
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    def compile_for(capability, arguments):
        card = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(card)
        kernels.clear()
        paged_attention(**arguments)
        return list(kernels)

    monkeypatch.setattr(JITFunction, "run", compile_only)
    return compile_for


@pytest.mark.parametrize(
    ("capability", "dtype", "case"),
    [
        (90, torch.bfloat16, QWEN),
        (90, torch.float16, Case(DECODING, size=192, value_size=128, softcap=30.0, sinks=True)),
        (90, torch.float32, Case(DECODING, heads=3, key_heads=1, size=8)),
        (80, torch.bfloat16, Case(DECODING, heads=71, key_heads=1, size=256)),
        (80, torch.float16, Case(DECODING, size=72, sinks=True)),
        (80, torch.float32, Case(DECODING, size=256, softcap=30.0)),
    ],
)
@pytest.mark.parametrize("spans", [DECODING, PROMPT], ids=["decoding", "prompt"])
def test_it_compiles_within_shared_memory_with_wide_asynchronous_loads(compile_for, capability, dtype, case, spans):
    kernels = compile_for(capability, replace(case, spans=spans).arguments(dtype))
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES for kernel in kernels)
    code = kernels[0].asm["ptx"]
    if dtype == torch.float32:
        assert "tf32" not in code
    else:
        assert "mma." in code and "cp.async.cg" in code


def test_no_length_batch_size_or_alignment_compiles_it_again(compile_for):
    kernels = set()
    for spans in [DECODING, decoding(12), decoding(*range(16)), decoding(*[2] * 300), PROMPT, ((0, 29),), PROMPT * 16]:
        arguments = replace(QWEN, spans=spans).arguments(torch.bfloat16)
        kernels.update(compile_for(90, arguments))
        for name in ["table", "rows", "firsts", "positions", "bounds"]:
            if arguments[name] is not None:
                arguments[name] = torch.cat([arguments[name][:1], arguments[name]])[1:]
        kernels.update(compile_for(90, arguments))
    assert sorted(kernel.name for kernel in kernels) == ["_attend", "_attend", "_merge"]
