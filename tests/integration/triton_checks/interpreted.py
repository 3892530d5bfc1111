"""The kernel's results, from Triton's interpreter. Its products do not know bf16."""

import pytest
import torch

from paged_cases import CASES, assert_follows_the_formula
from rollwright.sampler.triton_attention import paged_attention


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_kernel_follows_the_formula(name, dtype):
    arguments = CASES[name].arguments(dtype)
    assert_follows_the_formula(paged_attention(**arguments), arguments)
