"""The process of one tracker. It gets the setup, then steps and evaluations, and last whether the run finished."""

import importlib
import json
import os
import queue
import secrets
import signal
import time
from pathlib import Path
from typing import Any

from rollwright.workers.rpc import Channel, Closed

_ORPHAN_SECONDS = 120


class _TensorBoard:
    """Writes the events itself, since the usual writer is part of torch."""

    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        self._event = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
        writers = importlib.import_module("tensorboard.summary.writer.event_file_writer")
        self._writer = writers.EventFileWriter(str(folder))
        # This hides what an earlier start wrote from that step on, as after a false start.
        self._write(setup["next_step"], session_log={"status": "START"})
        for key in ("settings", "environment"):
            markdown = "".join(f"    {line}\n" for line in json.dumps(setup[key], indent=2).splitlines())
            tensor = {"dtype": "DT_STRING", "string_val": [markdown.encode()]}
            value = {"tag": key, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
            self._write(setup["next_step"], summary={"value": [value]})

    def log(self, step: int, values: dict[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": key, "simple_value": value} for key, value in values.items()]})

    def close(self, finished: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class _WandB:
    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = importlib.import_module("wandb")
        kept_id = folder / "run-id"
        if not (setup["next_step"] and kept_id.exists()):
            kept_id.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        self._run = wandb.init(
            id=kept_id.read_text().strip(),
            resume="allow",
            dir=folder.parent,
            project=os.environ.get("WANDB_PROJECT", "rollwright"),
            name=os.environ.get("WANDB_NAME", folder.parent.name),
            config=setup["settings"] | {"environment": setup["environment"]},
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
        # W&B's own step must rise, so it would drop an evaluation that a resume finishes.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


def serve(driver: Channel) -> None:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive(message: object) -> None:
        if isinstance(message, Closed):
            signal.alarm(_ORPHAN_SECONDS)  # If the driver was killed, nobody else would end a library that hangs.
            message = False
        inbox.put(message)

    driver.listen(receive)
    name, folder, setup = inbox.get()
    tracker = (_TensorBoard if name == "tensorboard" else _WandB)(folder, setup)
    while isinstance(message := inbox.get(), tuple):
        tracker.log(*message)
    tracker.close(finished=message)
