"""The scoring service as a Ray Serve application, with no replica while it is idle and no HTTP route."""

import asyncio
import logging
import re
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from rollwright.remote.service import ScoringService
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import require
from rollwright.utils.http import Failure
from rollwright.utils.threads import in_daemon_thread
from rollwright.workers.local import Launcher, memory_limit
from rollwright.workers.ray import connection, sources

AUTOSCALING = {
    "target_ongoing_requests": 2,
    "look_back_period_s": 15.0,
    "upscale_delay_s": 3.0,
    "downscale_delay_s": 60.0,
    "downscale_to_zero_delay_s": 120.0,
}
_START_SECONDS = 1800.0
"""Ray may first have to install the pool's packages."""
_CLOSE_SECONDS = 30.0
_WATCH_SECONDS = 2.0
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_starting = threading.Lock()
"""Serve must not be started by two threads at once."""


class ServeReplica:
    """Hosts the service. With no `__call__`, only a deployment handle reaches it, even if Serve has an HTTP proxy."""

    async def __init__(self, tasks: list[bytes], memory_limit: int | None) -> None:  # type: ignore[misc]
        connection.bind_serve_replica_to_node()
        sources.install()
        self._service = ScoringService(lambda: tasks, 1, memory_limit=memory_limit, pickle_examples=True)
        await self._service.outline()

    async def outline(self) -> bytes:
        return await self._service.outline()

    async def score(self, request: bytes) -> bytes:
        return await self._service.score(request)

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here, as one does whose worker can no longer start."""
        await self._service.outline()


def _janitor_class() -> type:
    """A local class is pickled by value, so the janitor runs on any node with no `runtime_env`."""

    class Janitor:
        """Serve's applications belong to the cluster, so one whose driver was killed would stay for ever."""

        def watch(self, application: str, sign_of_life: Any) -> None:
            """Ray removes the placement group `sign_of_life` when its driver ends, and not when a node does."""
            import ray

            while ray.util.placement_group_table(sign_of_life)["state"] != "REMOVED":
                time.sleep(_WATCH_SECONDS)
            with suppress(Exception):
                from ray import serve

                serve.delete(application)
            ray.kill(ray.get_runtime_context().current_actor)

    return Janitor


class ServeTransport:
    """Deploys the service, and calls it through a deployment handle. Ray must be connected until `close`."""

    where = ""
    pickle_examples = True

    def __init__(self, launcher: Launcher, name: str, requests_per_replica: int) -> None:
        self._ray, self._serve = require("ray", "ray"), require("ray.serve", "ray")
        self.application = f"rollwright-{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{secrets.token_hex(6)}"
        self._name, self._pool = name, launcher.pools[name]
        self._runtime_env = launcher.runtime_env(name)
        self._requests_per_replica = requests_per_replica
        self._handle: Any = None
        self._janitor: Any = None
        self._sign_of_life: Any = None
        self._closed = False

    async def connect(self, packed_tasks: list[bytes]) -> bytes:
        label = f"Ray Serve could not start the reward pool {self._name!r}"
        try:
            async with asyncio.timeout(_START_SECONDS):
                await in_daemon_thread(lambda: self._deploy(packed_tasks))  # Serve waits without deadlines.
                return await _result(self._handle.outline.remote())
        except TimeoutError:
            raise SettingsError(
                f"{label} within {_START_SECONDS:g} s. Check that a node has room for its `labels`, `cpus` and `gpus`."
            ) from None
        except (RuntimeError, ValueError, Failure, self._serve.exceptions.RayServeException) as error:
            cause = str(error).rpartition("SettingsError: ")[2]  # Without Serve's own frames
            raise SettingsError(f"{label}. Check its `packages` and the tasks' code. {cause}") from None

    async def send(self, request: bytes) -> bytes:
        return await _result(self._handle.score.remote(request))

    def close(self) -> None:
        self._closed = True
        deleting = threading.Thread(target=self._delete, daemon=True)
        deleting.start()
        deleting.join(_CLOSE_SECONDS)

    def _deploy(self, packed_tasks: list[bytes]) -> None:
        deployment = self._serve.deployment(
            ServeReplica,
            name="rewards",
            ray_actor_options={
                "num_cpus": self._pool.cpus or 0,
                "num_gpus": self._pool.gpus,
                "label_selector": self._pool.labels,
                "runtime_env": self._runtime_env,
            },
            max_ongoing_requests=self._requests_per_replica,
            # The first replica shows at the start whether the pool can run at all.
            autoscaling_config={"min_replicas": 0, "initial_replicas": 1, "max_replicas": self._pool.replicas}
            | AUTOSCALING,
            logging_config=_QUIET,
        )
        with _starting:
            if self._closed:
                return
            logging.getLogger("ray.serve").setLevel(logging.WARNING)
            # Where Serve is already running, this changes nothing.
            self._serve.start(proxy_location="Disabled", logging_config=_QUIET)
            self._sign_of_life = self._ray.util.placement_group([{"memory": 1}])
            janitor = self._ray.remote(_janitor_class()).options(
                name=f"{self.application}-janitor",
                lifetime="detached",
                num_cpus=0,
                max_restarts=-1,
                max_task_retries=-1,
            )
            self._janitor = janitor.remote()
            self._janitor.watch.remote(self.application, self._sign_of_life)
        bound = deployment.bind(packed_tasks, memory_limit(self._pool))
        try:
            self._handle = self._serve.run(bound, name=self.application, route_prefix=None)
        except RuntimeError as error:  # It names the deployment, and only that one's status has the cause.
            status = self._serve.status().applications.get(self.application)
            causes = [each.message for each in status.deployments.values()] if status else []
            raise RuntimeError("".join(causes) or str(error)) from None
        finally:
            if self._closed:
                self._delete()

    def _delete(self) -> None:
        """If this fails, the janitor deletes the application when the driver ends."""
        with _starting:
            if self._janitor is None or not self._ray.is_initialized():
                return
        with suppress(Exception):
            if self._handle is not None:
                self._handle.shutdown()
            self._serve.delete(self.application)
            self._ray.kill(self._janitor)
            self._ray.util.remove_placement_group(self._sign_of_life)


async def _result(response: Any) -> bytes:
    """Of a call through a deployment handle. Any error may be that of a lost replica, so it is worth another try."""
    try:
        data: bytes = await response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except Exception as error:
        cause = str(getattr(error, "cause", None) or error).strip()[:2000]
        raise Failure(f"failed in Ray Serve. {type(error).__name__}: {cause}", retry_after=0.0) from None
    return data
