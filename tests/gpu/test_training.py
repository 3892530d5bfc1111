"""A whole run, with its worker processes."""

import pytest

import rollwright as rw
from gpu.kernel_sized import save_model
from integration.runs import vowel_task


@pytest.mark.xdist_group("a run")
def test_a_short_run_learns_with_every_fast_path(tmp_path, request, capfd):
    on_gpu = not request.config.getoption("rehearse")
    run = rw.train(
        model=save_model("dense", tmp_path / "model", "bf16"),
        tasks=vowel_task("vowels"),
        out=tmp_path / "run",
        steps=12,
        groups_per_step=4,
        lr=3e-4,
        cache_tokens=8192,
        compile=on_gpu,
    )
    said = " ".join("".join(capfd.readouterr()).split())
    assert ("on cuda:0 in bfloat16" if on_gpu else "on cpu in float32") in said
    assert "exact but slow" not in said.replace(",", ""), "A fast path gave way."
    rows = run.metrics()
    assert max(row["logprob_gap"] or 0 for row in rows) < 3e-2
    assert not any(row["skipped"] for row in rows)
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.3
