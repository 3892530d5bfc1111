"""What the viewer says of runs that are live, stopped, resumed and killed."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec import to_builtins
from playwright.sync_api import expect

import rollwright as rw
from integration.viewed_charts import Chart
from integration.viewing import DEADLINE_SECONDS, also_exported, tab
from monitor.journals import add_step, new_run, viewing, writing
from rollwright.store.lock import FolderLock
from rollwright.types.observation import RunPlan

SCRIPT = """
import asyncio, sys
import rollwright as rw

model, out, lr, word = sys.argv[1:]
calls = []

async def agent(policy, example):
    if policy.info.index == 0:
        calls.append(example)
    if len(calls) > {good_groups}:
        {trouble}
    reply = await policy.chat(example["messages"])
    return len(reply.text) / 10

if __name__ == "__main__":
    data = [{{"messages": [{{"role": "user", "content": f"{{word}} {{n}}"}}]}} for n in range(8)]
    task = rw.Task("talk", agent, data=data, max_tokens=3, retries=0, failure_reward="skip")
    pools = {{"agents": {{"kind": "agent", "replicas": 1}}}}
    sizes = dict(steps=500, groups_per_step=4, group_size=2, max_lag=0)
    rw.train(model=model, tasks=[task], out=out, lr=float(lr), pools=pools, **sizes)
"""
FAIL, HANG = "raise ValueError('the database is gone')", "await asyncio.sleep(3600)"


def start(folder, model, out, *, lr, word, good_steps, then):
    """Trains in a process of its own. After `good_steps`, every episode does `then`."""
    (folder / "train.py").write_text(SCRIPT.format(good_groups=4 * good_steps, trouble=then))
    return subprocess.Popen([sys.executable, folder / "train.py", model, out, str(lr), word], cwd=folder)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("stopped")
    with start(folder, tiny(), folder / "stopped", lr=0.001, word="say", good_steps=4, then=FAIL) as process:
        assert process.wait(300) == 1
    return folder / "stopped"


@also_exported("show")
def test_a_run_that_an_error_stopped_says_why_and_how_old_its_last_reward_is(page, show, stopped):
    last = rw.open_run(stopped).metrics()[-1]["step"]
    assert last > 6
    show(stopped)
    expect(page.locator("#runs .badge")).to_have_text("stopped")
    expect(page.locator(".state h2")).to_have_text(f"Stopped by an error after step {last} of 500")
    expect(page.locator(".state-message")).to_contain_text("ValueError: the database is gone")
    expect(page.locator(".tile").first).to_contain_text(f"steps 3\N{EN DASH}4none in steps 5\N{EN DASH}{last}")
    expect(page.locator('[data-metric="reward/talk"] .chart-latest .muted')).to_have_text("step 4")
    page.get_by_role("link", name="Look for failed episodes").click()
    failed = [episode for episode in rw.open_run(stopped).episodes() if episode.status == "failed"]
    expect(page.locator("#count")).to_have_text(f"{len(failed)} episodes")


def test_a_resumed_run_is_live_through_a_long_step_until_it_is_killed(page, stopped, tiny, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "resumed")
    before = rw.open_run(out).metrics()[-1]["step"]
    with viewing(out) as address:
        page.goto(address)
        expect(page.locator("#runs .badge")).to_have_text("stopped")
        with start(tmp_path, tiny(), out, lr=0.002, word="say", good_steps=3, then=HANG) as process:
            try:
                sentence = page.locator(".state h2")
                expect(sentence).to_contain_text(f"Step {before + 3} of 500 is done", timeout=300_000)
                for segment in (out / "journal").iterdir():  # As after a day in one step.
                    os.utime(segment, (time.time() - 86_400,) * 2)
                expect(page.locator(".state")).to_contain_text("last wrote 24 h ago")
                expect(page.locator("#runs .badge")).to_have_text("live")
            finally:
                process.kill()
        expect(sentence).to_have_text(f"Killed after step {before + 3} of 500")
        chart = Chart(page, "reward/talk")
        assert chart.drawn["events"] == [["resume", pytest.approx(chart.x.pixel(before), abs=0.1)]]
        assert chart.area.locator(".raw").get_attribute("d").count("M") == 2, "The failed steps are a gap."
        tab(page, "Settings")
        lr = page.locator("tr.changed").filter(has=page.get_by_text(re.compile(r"^lr")))
        expect(lr.locator("td div")).to_have_text(["0.001 at the start", f"0.002 after step {before}"])
        expect(page.locator("tr.changed", has_text="tasks.talk.agent (code)")).to_contain_text(f"after step {before}")


def test_other_data_of_the_same_length_and_other_code_are_marked(page, stopped, tiny, tmp_path):
    with start(tmp_path, tiny(), tmp_path / "other", lr=0.001, word="tell", good_steps=0, then=FAIL) as process:
        assert process.wait(300) == 1
    with viewing(stopped, tmp_path / "other") as address:
        page.goto(f"{address}#settings")
        expect(page.locator("td", has_text="<8 examples>")).to_have_count(2)
        names = ["out", "tasks.talk.data (contents)", "tasks.talk.agent (code)"]
        expect(page.locator("#differences tbody th")).to_have_text([f"{name}differs" for name in names])
        page.get_by_label("Filter settings").fill("DATA")
        page.reload()
        expect(page.locator("#differences tbody th")).to_have_text([f"{names[1]}differs"])


def test_the_command_follows_a_live_run_from_before_its_first_step(page, tmp_path):
    path = new_run(tmp_path / "run", steps=1000)
    (lock := FolderLock(path)).acquire()
    command = [Path(sys.executable).with_name("rollwright"), "view", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, writing(path) as journal:
        try:
            page.goto(next(word for word in process.stderr.readline().split() if word.startswith("http")))
            expect(page.locator(".state h2")).to_have_text("The first step is under way")
            expect(page.locator("#diagnosis")).to_contain_text("It begins with the first step")
            tab(page, "Timeline")
            expect(page.get_by_text("No episode has finished yet")).to_be_visible()
            journal.add_observation(to_builtins(RunPlan(1000)))
            for step in range(1, 11):
                add_step(journal, step, **{"wait_seconds/episodes": 10.0})
            expect(page.get_by_text("40 episodes in")).to_be_visible()
            tab(page, "Overview")
            # 990 steps of 10 s are 2 h 45 min, less the time since the last one.
            left = re.compile(r"^Step 10 of 1,000 is done, with about 2 h 4[0-5] min left$")
            expect(page.locator(".state h2")).to_have_text(left)
            process.send_signal(signal.SIGINT)
            assert process.wait(DEADLINE_SECONDS) == 0
            expect(page.locator("#alerts")).to_contain_text("does not answer")
            expect(page.locator("#runs .badge")).to_have_text("unknown")
        finally:
            process.kill()
            lock.release()
