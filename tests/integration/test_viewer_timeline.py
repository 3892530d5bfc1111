"""The viewer's timeline and its exported file, as Chromium shows them."""

import re
from contextlib import closing
from itertools import count
from urllib.parse import parse_qsl

import numpy as np
import pytest
from playwright.sync_api import expect

from integration.viewed_charts import Chart, time_axis
from integration.viewed_run import TIMEOUT_SECONDS
from integration.viewing import also_exported, places_of, tab, until
from monitor.journals import BEGAN, add_step, episode, new_run, viewing
from rollwright.monitor.viewer import page as export
from rollwright.monitor.viewer import timeline
from rollwright.monitor.viewer.run import open_runs
from rollwright.store.entries import Kind, read_entries
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Span

ENVIRONMENT, FAILED, LEARNING = (0x1F, 0xB3, 0x91), (0xCF, 0x3A, 0x45), (0xB0, 0x4F, 0xC4)


def fields(page):
    return dict(parse_qsl(page.url.partition("?")[2]))


def on_screen(colour, canvas):
    box = canvas.bounding_box()
    return np.array(places_of(colour, canvas)).reshape(-1, 2) + np.array([box["x"], box["y"]])


def opened(page):
    return page.locator(".episode-head h2")


@also_exported("show")
def test_every_attempt_of_an_episode_that_held_a_step_up_is_drawn_where_the_axis_says(page, show, viewed_run):
    entries = read_entries(viewed_run.path / "journal", Kind.TRAIN_EPISODE, Kind.EVAL_EPISODE, Kind.ATTEMPT)
    played = [(e["id"], e["timeline"][0][1], e["timeline"][-1][2]) for _, e in entries if e["timeline"]]
    origin = min(start for _, start, _ in played)
    [slow] = [each for each in viewed_run.episodes() if each.example.get("trouble") == "timeout" and each.id[-1] == "1"]
    attempts = [(start - origin, end - origin) for name, start, end in played if name == slow.id]
    assert len(attempts) == 3 and attempts[0][1] - attempts[0][0] >= TIMEOUT_SECONDS
    show(viewed_run.path)
    page.goto(f"{page.url}#timeline?step={slow.step}")
    name = page.locator(".timeline-names a", has_text=f"{slow.id} 3 attempts")
    place = name.evaluate("(name) => [...name.parentNode.children].indexOf(name)")
    canvas, axis = page.locator(".timeline-slowest"), time_axis(page)
    row = canvas.bounding_box()["y"] + 22 * place + 11
    ends = [x for x, y in on_screen(FAILED, canvas) if abs(y - row) < 1]
    assert [min(ends) + 2, max(ends) - 1] == pytest.approx([axis.pixel(end) for _, end in attempts[:2]], abs=1.5)
    page.mouse.move(axis.pixel(sum(attempts[1]) / 2), row)
    expect(page.locator("#tip")).to_contain_text(f"{slow.id} · repairattempt2statusfailed, and retried")
    page.mouse.click(axis.pixel(sum(attempts[1]) / 2), row)
    expect(opened(page)).to_have_text(slow.id)
    assert fields(page) == {"episode": slow.id, "attempt": "2"}


@also_exported("show")
def test_a_step_or_an_episode_that_does_not_exist_gets_a_message(page, show, viewed_run):
    show(viewed_run.path)
    tab(page, "Timeline")
    expect(page.locator(".timeline")).to_be_visible()
    page.get_by_role("spinbutton", name="Step").fill("99")
    page.keyboard.press("Enter")
    expect(page.get_by_text("There is no step 99. The run has steps 1\N{EN DASH}4.")).to_be_visible()
    expect(page.locator(".timeline")).to_be_hidden()
    for query, message in [("step=1.5", "There is no step 1.5."), ("episode=g99.0", "no times of an episode g99.0")]:
        page.goto(page.url.replace(page.url.partition("?")[2], query))
        expect(page.get_by_text(message)).to_be_visible()
    page.get_by_role("button", name="Latest").click()
    expect(page.locator(".timeline")).to_be_visible()


def test_zooming_keeps_the_axis_true_and_is_in_the_address(page, show, tmp_path):
    clock = count(BEGAN + 18, 5).__next__  # Steps end where their episodes do, and not years after.
    with closing(JournalWriter(new_run(tmp_path / "run") / "journal", clock)) as journal:
        for step in range(1, 21):
            add_step(journal, step)
    show(tmp_path / "run")
    tab(page, "Timeline")
    expect(page.locator(".key", has_text="sampling")).to_have_text("sampling 40%")
    canvas = page.locator(".timeline-all")
    until(lambda: places_of(LEARNING, page.locator(".timeline-learner")))
    whole = time_axis(page)
    assert "0:02:00" in whole.labels
    # The episodes of step 16 are in their environment from 152 s to 153 s after the first began.
    page.mouse.move(whole.pixel(152.5), canvas.bounding_box()["y"] + 10)
    page.mouse.wheel(0, -1800)
    expect(page).to_have_url(re.compile("from="))
    page.reload()
    expect(page.locator("#window")).to_contain_text("4 episodes in")
    axis, across = time_axis(page), on_screen(ENVIRONMENT, canvas)[:, 0]
    assert [across.min(), across.max() + 1] == pytest.approx([axis.pixel(152), axis.pixel(153)], abs=1.5)
    page.go_back()
    until(lambda: time_axis(page).labels == whole.labels)


@pytest.mark.parametrize("most", [2000, 500], ids=["all drawn", "a sample drawn"])
def test_a_straggler_among_1024_can_be_seen_and_clicked(page, tmp_path, monkeypatch, most):
    monkeypatch.setattr(timeline, "MAX_EPISODES", most)
    members = [episode("g1", index, start=BEGAN + index / 1024) for index in range(1024)]
    members[611].timeline.append(Span("environment", BEGAN + 6, BEGAN + 60))
    with closing(JournalWriter(new_run(tmp_path / "run") / "journal", lambda: BEGAN + 61)) as journal:
        add_step(journal, 1, members)
    with viewing(tmp_path / "run") as address:
        page.goto(f"{address}#timeline?step=1")
        expect(page.locator(".timeline-names a").first).to_have_text("g1.611 59.4 s")
        expect(page.locator("#window")).to_contain_text("sample of 500" if most == 500 else "1,024 episodes")
        middle = time_axis(page).pixel(30)
        column = [y for x, y in on_screen(ENVIRONMENT, page.locator(".timeline-all")) if x == round(middle)]
        assert len(column) >= 2
        page.mouse.click(middle, column[0] - 3)
        expect(opened(page)).to_have_text("g1.611")


def test_an_export_says_what_it_left_out_and_all_that_can_be_clicked_leads_somewhere(page, viewed_run, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "MAX_EPISODES", 12)
        export.export_html(open_runs([viewed_run.path]), tmp_path / "run.html")
    everything = {split: viewed_run.episodes(split) for split in ("train", "eval")}
    total, failed = sum(map(len, everything.values())), [e for e in everything["train"] if e.status == "failed"]
    page.goto((tmp_path / "run.html").as_uri())
    page.get_by_text(f"This file holds 12 of the {total} episodes of the run.").click()
    rows = [row.split("\t") for row in page.locator("#sample tbody tr").all_inner_texts()]
    assert {(task, split) for task, split, *_ in rows} == {(e.task, s) for s, each in everything.items() for e in each}
    counts = np.array([list(map(int, row[3].split(" of "))) for row in rows])
    assert counts.min() >= 1 and counts.sum(axis=0).tolist() == [12, total]
    assert sum(held for (held, _), row in zip(counts, rows, strict=True) if row[2] == "failed") == len(failed)

    led_to_episodes = set()
    for task, step in [(task, step) for task in ("repair", "recall") for step in range(5)]:
        chart = Chart(page, f"reward/{task}")
        page.mouse.move(chart.x.pixel(step), chart.drawn["y"][1]["tick"][1])
        offered = chart.area.evaluate("(area) => getComputedStyle(area).cursor") == "pointer"
        page.mouse.click(chart.x.pixel(step), chart.drawn["y"][1]["tick"][1])
        assert offered == ("#episodes" in page.url)
        led_to_episodes.add(offered)
        if offered:
            expect(page.locator("#count")).to_have_text(re.compile(r"[1-9]\d* episodes? in this file"))
            page.go_back()
    assert led_to_episodes == {True, False}

    tab(page, "Timeline")
    page.get_by_role("button", name="Whole run").click()
    expect(page.locator("#window")).to_contain_text("only those that this file holds")
    bars = page.evaluate("""() => {
      const { lanes, laneHeight, x, canvas } = app.tab.all, box = canvas.getBoundingClientRect();
      return lanes.flatMap((lane, place) => lane.map(({ id, attempts: [{ start, end }] }) =>
        [id, box.x + x.pixel((start + end) / 2), box.y + (place + 0.5) * laneHeight]));
    }""")
    assert len(bars) == 12
    for name, x, y in bars:
        page.mouse.click(x, y)
        expect(opened(page)).to_have_text(name)
        page.go_back()
        expect(page.locator(".timeline")).to_be_visible()
