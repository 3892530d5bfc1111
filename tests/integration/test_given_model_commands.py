"""The commands, on an adapter of a quantised base that has code of its own."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from flat_reference import plain_model
from model.checkpoints import save_adapter, save_fp8, save_with_code
from rollout.clients import HELLO, ask
from tiny_models import tokenizer

COMMAND = [sys.executable, "-m", "rollwright"]


@pytest.fixture
def adapted(tiny, tmp_path, monkeypatch):
    """The model that tmp_path/adapter stands for."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    plain = plain_model(save_fp8(tiny(), tmp_path / "fp8"))
    plain.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    save_with_code(tmp_path / "fp8", tmp_path / "base", "commanded")
    return save_adapter(tmp_path / "base", tmp_path / "adapter", plain)


def test_it_is_refused_with_no_question_and_served_once_it_is_trusted(adapted, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"question": "a", "answer": "b"}')
    (tmp_path / "run.toml").write_text(
        'model = "adapter"\n[[tasks]]\nname = "t"\ndata = "data.jsonl"\nreward = "exact"'
    )
    check = [*COMMAND, "check", tmp_path / "run.toml"]
    refused = subprocess.run(check, input="y\ny\ny\n", capture_output=True, text=True, timeout=300)
    assert refused.returncode == 2 and "set `trust_remote_code` to true" in refused.stderr
    assert "[y/N]" not in refused.stdout + refused.stderr and not (tmp_path / "code-ran").exists()

    serve = [*COMMAND, "serve", "adapter", "--port", "0", "--api-key", "key", "--trust-remote-code"]
    with subprocess.Popen(serve, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next((line for line in process.stderr if line.startswith(("Serving", "Error"))), "")
            assert line.startswith("Serving"), line
            reply = ask(SimpleNamespace(base_url=line.split()[-1], api_key="key"), max_tokens=8, temperature=0)
        finally:
            process.terminate()
    prompt = tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = adapted.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    assert reply.choices[0].message.content == tokenizer().decode(expected).removesuffix("<end>").strip() != ""
