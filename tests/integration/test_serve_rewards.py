"""Reward functions in a real Ray Serve deployment. This file is also the program of a driver that gets killed."""

import ipaddress
import os
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import rollwright as rw
from remote import support
from remote.support import DEADLINE, TASKS, TOKEN, episode, score_cases, task
from rollwright.config.pools import Pool
from rollwright.remote import serve as serving
from rollwright.workers.jobs import RolloutDone
from rollwright.workers.ray.launcher import RayLauncher

QUICK = {"look_back_period_s": 1.0, "metrics_interval_s": 0.5, "upscale_delay_s": 0.5, "downscale_delay_s": 1.0}


@contextmanager
def serve_driver(tasks=TASKS, **fields):
    pool = Pool(kind="reward", backend="serve", **fields)
    with RayLauncher({"far": pool}, tasks) as launcher, support.remote_driver(launcher, tasks) as driver:
        yield driver


def applications():
    from ray import serve

    return serve.status().applications


def replicas(driver):
    return sum(applications()[driver.pool.transport.application].deployments["rewards"].replica_states.values())


def inside(folder):
    """The worker's process id for each call of `gated`."""
    return [int(file.name.split(".")[1]) for file in folder.glob("*.in")]


def gated(folder, count):
    return [RolloutDone(episode("gated", id=str(n), folder=str(folder), value=n)) for n in range(count)]


def replica_of(worker):
    return psutil.Process(worker).parent().parent()  # Past its reaper


def test_the_local_pool_a_url_and_serve_give_the_same_records(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_REWARD_TOKEN", TOKEN)
    with support.local_driver() as driver:
        expected = score_cases(driver, tmp_path)
    assert {each.id for each in expected if each.status == "ok"} == {"short", "long", "own", "verl", "flaky"}
    with support.served(rw.reward_handler(TASKS, workers=1)) as url, support.url_driver(url) as driver:
        assert score_cases(driver, tmp_path) == expected
    with serve_driver() as driver:
        assert score_cases(driver, tmp_path) == expected
        assert driver.score(RolloutDone(episode("reads_object", object=range(3))))[0].reward == 0


@pytest.mark.slow
def test_it_scales_to_zero_and_up_again_on_its_nodes_and_outlasts_a_killed_replica(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "AUTOSCALING", serving.AUTOSCALING | QUICK | {"downscale_to_zero_delay_s": 1.0})
    with serve_driver(replicas=2, labels={"name": "b"}, cpus=1) as driver:
        driver.until(lambda: replicas(driver) == 0)
        for work in gated(tmp_path, 24):
            driver.pool.submit(work)
        driver.until(lambda: len(inside(tmp_path)) >= 16)
        workers = set(inside(tmp_path))
        assert (len(workers), replicas(driver), len(inside(tmp_path))) == (2, 2, 16)
        assert workers <= {each.pid for each in ray_cluster.processes("b")}

        everything = [process for node in ray_cluster.nodes for process in ray_cluster.processes(node)]
        pids = {each.pid for each in everything}
        ports = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN" and each.pid in pids]
        assert {each.pid for each in ports} >= {replica_of(each).pid for each in workers}
        addresses = [ipaddress.ip_address(each.laddr.ip) for each in ports]
        assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
        assert not sys.modules["ray.serve"].status().proxies

        replica_of(lost := workers.pop()).kill()
        driver.until(lambda: not psutil.pid_exists(lost))
        (tmp_path / "open").touch()
        assert sorted(each.reward for each in driver.results(24)) == list(range(24))
        driver.until(lambda: replicas(driver) == 0)


@pytest.mark.slow
def test_a_pool_has_its_own_packages_and_gpus(ray_cluster, tmp_path):
    wheel = tmp_path / "only_here-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_here.py", "VALUE = 5")
        archive.writestr("only_here-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: only_here\nVersion: 1.0\n")
        archive.writestr("only_here-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("only_here-1.0.dist-info/RECORD", "")
    ray_cluster.add_node("gpus", gpus=3)
    with serve_driver([task("t", ["surroundings"])], gpus=2, packages=["--no-index", str(wheel)]) as driver:
        assert driver.score(RolloutDone(episode("t")))[0].rewards == {"package": 5, "gpus": 2}


@pytest.mark.slow
def test_code_that_fails_on_the_nodes_stops_the_start(ray_cluster, tmp_path):
    file = tmp_path / "picky.py"
    file.write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'only on the driver'\ndef f(episode): return 1\n")
    tasks = [rw.Task("t", data="unread.jsonl", reward=f"{file}:f")]
    with pytest.raises(rw.SettingsError, match=r"(?s)reward pool 'far'.*only on the driver"), serve_driver(tasks):
        pass


@pytest.mark.slow
def test_close_and_a_killed_driver_each_remove_their_own_application_only(ray_cluster, tmp_path):
    named = tmp_path / "application"
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    other = subprocess.Popen([sys.executable, "-P", __file__, named], env=os.environ | {"PYTHONPATH": path})
    try:
        with serve_driver() as driver:
            driver.until(lambda: named.exists() or other.poll() is not None)
            from ray import serve

            users = serve.run(serve.deployment(lambda: "hello").options(name="f").bind(), name="own", route_prefix=None)
            assert applications().keys() == {"own", driver.pool.transport.application, named.read_text()}
            assert len(janitors()) == 2
            driver.pool.close()
            assert applications().keys() == {"own", named.read_text()}
            other.kill()
            driver.until(lambda: applications().keys() == {"own"})
            driver.until(lambda: not janitors())
            assert users.remote().result(timeout_s=DEADLINE) == "hello"
            serve.delete("own")
    finally:
        other.kill()
        other.wait()


def janitors():
    from ray.util import list_named_actors

    return [actor for actor in list_named_actors(all_namespaces=True) if actor["name"].endswith("-janitor")]


if __name__ == "__main__":
    with serve_driver() as own:
        draft = Path(sys.argv[1]).with_suffix(".draft")
        draft.write_text(own.pool.transport.application)
        draft.rename(sys.argv[1])
        time.sleep(10 * DEADLINE)
