"""An evaluation, a run and a check, one after another on one attached server."""

import asyncio
import json

from aiohttp import web
from typer.testing import CliRunner

import rollwright as rw
from rollwright.cli.main import app
from rollwright.sampler.remote_launch import private_folder
from sampler.contract import in_loop
from sampler.sglang_stand_in import stand_in
from sampler.support import save_served_model


@in_loop
async def test_only_a_run_changes_the_servers_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "sampling-key")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin-key")
    monkeypatch.chdir(tmp_path)
    model = save_served_model(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "hi", "target": "a"}))
    task = rw.Task("t", data="data.jsonl", reward=lambda episode: int(episode.id[-1]), max_tokens=3)
    async with stand_in(model).serving() as server:
        pools = {"s": {"kind": "sampler", "backend": "sglang", "url": server.url}}
        settings = {"model": model, "tasks": [task], "pools": pools, "precision": "fp32"}
        evaluation = await asyncio.to_thread(rw.evaluate, samples=2, **settings)
        assert evaluation.scores["t"]["reward"] == 0.5 and server.tokens_sampled
        assert set(server.controls) <= {"abort_request"}

        with private_folder(tmp_path) as folder:  # The same server, under another address.
            await web.UnixSite(server.runner, folder / "a.sock").start()
            settings["pools"] = {"s": pools["s"] | {"url": f"unix:{folder}/a.sock"}}
            await asyncio.to_thread(rw.train, out="out", steps=1, groups_per_step=1, group_size=2, **settings)
        assert "update_weights_from_disk" in server.controls

        server.controls.clear()
        (tmp_path / "run.toml").write_text(
            f'model = "{model}"\nprecision = "fp32"\n[[tasks]]\nname = "t"\ndata = "data.jsonl"\nreward = "exact"\n'
            f'[pools.s]\nkind = "sampler"\nbackend = "sglang"\nurl = "{server.url}"\n'
        )
        checked = await asyncio.to_thread(CliRunner().invoke, app, ["check", "run.toml"])
    assert checked.exit_code == 2 and f"holds the weights of the run in {tmp_path / 'out'}" in checked.output
    assert server.controls == []
