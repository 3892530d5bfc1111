"""A real Ray cluster on loopback. Its nodes belong to a process that runs this file, and end with the tests.

A driver, in the tests' process or in another, reaches it by the variables in `RayCluster.environment`.
"""

import json
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE = 180
NODES = {
    "head": {"labels": {"role": "head"}, "cpus": 4},
    "a": {"labels": {"role": "worker", "name": "a"}, "cpus": 4},
    "b": {"labels": {"role": "worker", "name": "b"}, "cpus": 4},
}


class RayCluster:
    def __init__(self, nodes=NODES):
        """The first node is the head. CPUs and GPUs are only numbers to Ray, so any may be declared."""
        from rollwright.workers.ray.connection import loopback_environment
        from rollwright.workers.reaper import ReapedProcess

        self._scratch = tempfile.TemporaryDirectory(prefix="rw", dir="/tmp")
        self.nodes = {}
        """By name, each live node's `id`, its `folder` (a worker's ROLLWRIGHT_RAY_FOLDER) and its `raylet`'s pid."""
        switches = loopback_environment(Path(self._scratch.name))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._process = ReapedProcess(command, env=os.environ | switches, pass_fds=[theirs.fileno()])
            ours.settimeout(PATIENCE)
            self._connection = ours.makefile("rw")
        try:
            for name, node in nodes.items():
                self.add_node(name, **node)
        except BaseException:
            self.close()
            raise
        self.address = next(iter(self.nodes.values()))["address"]
        self.environment = {name: value for name, value in switches.items() if name.startswith("RAY_")}
        self.environment["RAY_ADDRESS"] = self.address

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._connection.close()
        self._scratch.cleanup()

    def add_node(self, name, labels=None, cpus=4, gpus=0, variables=None, python=sys.executable):
        self.nodes[name] = self._ask("add", name, labels or {}, cpus, gpus, variables or {}, str(python))

    def kill_node(self, name):
        """As a power cut would: its workers die too. Returns when Ray has noticed."""
        self._ask("kill", name)
        del self.nodes[name]

    def processes(self, name):
        """All that the node has started."""
        return psutil.Process(self.nodes[name]["raylet"]).children(recursive=True)

    def node_of(self, folder):
        return next(name for name, node in self.nodes.items() if node["folder"] == folder)

    def restore(self, nodes=NODES):
        for name in self.nodes.keys() - nodes.keys():
            self.kill_node(name)
        for name in nodes.keys() - self.nodes.keys():
            self.add_node(name, **nodes[name])

    def _ask(self, *request):
        print(json.dumps(request), file=self._connection, flush=True)
        answer = self._connection.readline()
        assert answer, "The cluster's process has ended. Its error is in the captured output."
        return json.loads(answer)


def _serve(connection):
    import ray
    from ray.cluster_utils import Cluster

    # Ray gives a node a fixed time to start. On a busy machine, only the agents of a minimal install make it.
    ray._private.utils.get_dashboard_dependency_error = ImportError
    cluster, nodes = Cluster(shutdown_at_exit=False), {}

    def add(name, labels, cpus, gpus, variables, python):
        sys.executable = python  # Ray starts the node's processes with it.
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_timeout_ms": 4000}
        quick |= {"health_check_failure_threshold": 3, "worker_register_timeout_seconds": PATIENCE}
        idle = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        head = {"_system_config": quick | idle, "no_monitor": True}
        # A folder of its own lets a process tell Ray which of this machine's nodes it is on.
        other = {"temp_dir": tempfile.mkdtemp(prefix="", dir=os.environ["RAY_TMPDIR"]), "include_log_monitor": True}
        node = nodes[name] = cluster.add_node(
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            object_store_memory=200 << 20,
            num_cpus=cpus,
            num_gpus=gpus,
            labels=labels,
            env_vars=variables,
            **(other if nodes else head),
        )
        raylet = node.all_processes["raylet"][0].process.pid
        return {"id": node.node_id, "folder": node.temp_dir, "raylet": raylet, "address": cluster.address}

    def add_patiently(*arguments):
        """Ray's time for a start is fixed, and short for an overloaded machine."""
        for _ in range(2 if nodes else 0):
            before = psutil.Process().children()
            with suppress(Exception):
                return add(*arguments)
            for process in set(psutil.Process().children()) - set(before):
                process.kill()
        return add(*arguments)

    def kill(name):
        node = nodes.pop(name)
        with suppress(psutil.Error):
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            family = [raylet, *raylet.children(recursive=True)]
            for act in (psutil.Process.suspend, psutil.Process.kill):  # None may live to report another's death.
                for process in family:
                    with suppress(psutil.Error):
                        act(process)
        cluster.remove_node(node, allow_graceful=False)
        while any(each["NodeID"] == node.node_id and each["Alive"] for each in cluster.global_state.node_table()):
            time.sleep(0.05)

    for request in connection:
        action, *arguments = json.loads(request)
        print(json.dumps({"add": add_patiently, "kill": kill}[action](*arguments)), file=connection, flush=True)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])).makefile("rw"))
