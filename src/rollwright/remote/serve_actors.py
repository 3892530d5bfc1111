"""What a Serve reward pool runs in the cluster: its replicas, and a janitor that outlives the driver.

This module travels by value, to nodes that may lack Rollwright. So it imports only the standard library at its top.
"""

import time
from contextlib import suppress
from typing import Any

_WATCH_SECONDS = 2.0


class Replica:
    """It has no `__call__`, so only a deployment handle reaches it, even where Serve has an HTTP proxy."""

    async def __init__(self, tasks: list[bytes], memory_limit: int | None) -> None:  # type: ignore[misc]
        from rollwright.remote.handler import ScoringService
        from rollwright.workers.ray import connection, sources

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
