"""Weights cross a real Ray cluster of three nodes. This file is also the program of each process that takes part."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

NAMESPACE, WEIGHT_STORE = "store-test", "weights"
ANSWER = "answer: "  # Ray writes to the same output.
ELEMENTS = 4 << 20
FULL = 2 * 2 * ELEMENTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What the driver saw. It is a process of its own because Ray reads these switches when it is imported."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # Or Ray asks cloud metadata servers.
    scratch = tempfile.mkdtemp()  # Short, since it holds sockets.
    switches = {
        "RAY_TMPDIR": scratch,
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, __file__, "drive", str(home / "seen.json"), scratch]
    with subprocess.Popen(command, env=os.environ | switches, start_new_session=True) as driver:
        try:
            assert driver.wait(600) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
            shutil.rmtree(scratch, ignore_errors=True)
    return json.loads((home / "seen.json").read_text())


def test_a_weight_store_holds_named_bytes(seen):
    assert seen["named bytes"] == {"a": "new", "empty": "", "deleted": None, "listed": ["a", "ab"]}


def test_versions_outlive_their_publishers_and_arrive_exactly_on_another_node(seen):
    first, second = seen["pulls"]
    assert first["exact"] and second["exact"]
    assert first["bytes"] > FULL > 20 * second["bytes"]


def test_the_weights_stay_off_the_node_of_the_driver_and_the_registry(seen):
    assert seen["nodes with weights"] == ["learner"]
    assert not seen["driver imported torch"]


def test_weights_lost_with_their_node_are_an_error_and_a_new_learner_replaces_them(seen):
    assert "Cannot pull version 1" in seen["after the loss"]
    assert seen["after the restart"]["exact"]


def test_a_weight_store_without_a_cluster_or_a_registry_says_so(seen):
    assert "ray.init" in seen["unconnected"]
    assert "no weight store 'other'" in seen["unknown"]
    assert "ActorDiedError" in seen["closed"]


def weights(version, part):
    import torch

    tensor = torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(part)).bfloat16()
    tensor[:: 1000 - version] = -0.0
    return f"part{part}", tensor


def connect(address, folder):
    import ray

    from rollwright.weights.store import WeightStoreSpec

    # Among the nodes of one host, Ray attaches a process to the head unless a folder singles out another.
    ray.init(address=address, namespace=NAMESPACE, _node_ip_address="127.0.0.1", _temp_dir=folder, log_to_driver=False)
    return WeightStoreSpec("ray", WEIGHT_STORE).open()


def publish(address, folder, learner_id):
    from rollwright.weights.sync import Publisher

    weight_store = connect(address, folder)
    for part in range(2):
        publisher = Publisher(weight_store, part, 2, learner_id=learner_id, bucket_bytes=2 << 20)
        for version in range(2):
            publisher.publish(version, [weights(version, part)])


def pull(address, folder):
    """Pulls each version that it is sent, with the same subscriber unless told to start afresh."""
    import torch

    from rollwright.weights.sync import Subscriber

    weight_store = connect(address, folder)
    subscriber = Subscriber(weight_store)
    for line in sys.stdin:
        subscriber = Subscriber(weight_store) if "afresh" in line else subscriber
        version, before = int(line.split()[0]), subscriber.bytes_pulled
        got = {}
        error = error_of(lambda: got.update(subscriber.pull(version, 120)))  # noqa: B023
        wanted = dict(weights(version, part) for part in range(2))
        exact = got.keys() == wanted.keys() and all(
            torch.equal(got[name].view(torch.int16), wanted[name].view(torch.int16)) for name in wanted
        )
        answer = {"exact": exact, "bytes": subscriber.bytes_pulled - before, "error": error}
        print(f"\n{ANSWER}{json.dumps(answer)}", flush=True)


def error_of(action):
    from rollwright.types.errors import RunError

    try:
        action()
    except (RunError, OSError) as error:
        return str(error)
    return ""


def drive(out, scratch):
    import ray
    from ray.cluster_utils import Cluster

    from rollwright.weights.store import RayWeightStore

    seen = {"unconnected": error_of(lambda: RayWeightStore(WEIGHT_STORE))}
    cluster = Cluster()
    try:
        options = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 100 << 20}
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        nodes = {"head": cluster.add_node(num_cpus=1, _system_config=quick, **options)}
        for name in ("learner", "sampler"):
            nodes[name] = cluster.add_node(num_cpus=1, temp_dir=f"{scratch}/{name}", **options)
        ray.init(address=cluster.address, namespace=NAMESPACE, _node_ip_address="127.0.0.1", log_to_driver=False)
        weight_store = RayWeightStore.create(WEIGHT_STORE)
        seen["unknown"] = error_of(lambda: RayWeightStore("other"))
        seen["named bytes"] = use_as_a_mapping(weight_store)
        seen |= move_weights(cluster, nodes, weight_store)
        weight_store.close()
        seen["closed"] = error_of(lambda: [weight_store.list() for _ in range(10_000)])
        seen["driver imported torch"] = "torch" in sys.modules
    finally:
        ray.shutdown()
        cluster.shutdown()
    Path(out).write_text(json.dumps(seen))


def use_as_a_mapping(weight_store):
    for name, data in [("a", b"old"), ("a", b"new"), ("ab", b"x"), ("empty", b""), ("deleted", b"x")]:
        weight_store.put(name, data)
    weight_store.delete("deleted")
    weight_store.delete("never there")
    read = {name: weight_store.get(name) for name in ("a", "empty", "deleted")}
    return {name: None if data is None else bytes(data).decode() for name, data in read.items()} | {
        "listed": weight_store.list("a")
    }


def move_weights(cluster, nodes, weight_store):
    import ray

    def start(node, *arguments, **options):
        command = [sys.executable, __file__, arguments[0], cluster.address, nodes[node].temp_dir, *arguments[1:]]
        return subprocess.Popen(command, text=True, **options)

    def ask(line):
        print(line, file=sampler.stdin, flush=True)
        return json.loads(next(said for said in sampler.stdout if said.startswith(ANSWER)).removeprefix(ANSWER))

    seen = {}
    with start("sampler", "pull", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sampler:
        assert start("learner", "publish", "first").wait() == 0
        references = [ray.get(weight_store._registry.get.remote(name))[0] for name in weight_store.list("weights.")]
        locations = ray.experimental.get_object_locations(references).values()
        holders = {node for location in locations for node in location["node_ids"]}
        seen["nodes with weights"] = [name for name, node in nodes.items() if node.node_id in holders]
        seen["pulls"] = [ask("0"), ask("1")]
        assert start("learner", "publish", "second").wait() == 0
        cluster.remove_node(nodes["learner"], allow_graceful=False)
        seen["after the loss"] = ask("1 afresh")["error"]
        assert start("sampler", "publish", "third").wait() == 0
        seen["after the restart"] = ask("1")
        sampler.communicate()
    return seen


if __name__ == "__main__":
    {"drive": drive, "publish": publish, "pull": pull}[sys.argv[1]](*sys.argv[2:])
