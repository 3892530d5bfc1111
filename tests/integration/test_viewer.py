"""The viewer's charts, figures, addresses and settings, as Chromium shows them."""

import json
import math
import re
import statistics
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from integration.viewed_charts import Chart
from integration.viewing import also_exported, places_of, tab, until
from monitor.journals import CUT_OFF, MARKUP, TASKS, add_step, episode, new_run, run_of, viewing, writing
from rollwright.store.best import write_score
from rollwright.store.entries import Kind
from rollwright.store.folder import RunFolder
from rollwright.store.segments import SegmentWriter
from rollwright.types.life import EarlyEnd, HeldOutScore
from rollwright.types.values import pack

FIRST_RUN, SECOND_RUN, FIRST_RUN_IN_THE_DARK = (0x4F, 0x5B, 0xD5), (0xE0, 0x7B, 0x1A), (0x87, 0x92, 0xFF)


def points(rows, key):
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def run_with(path, steps, metrics_of, **settings):
    """It has steps, and no episodes."""
    with writing(new_run(path, **settings)) as journal:
        for step in range(1, steps + 1):
            journal.add_step({"step": step} | metrics_of(step), {})
    return path


def tile(page, name):
    return page.locator(".tile").filter(has=page.get_by_text(name, exact=True)).locator(".tile-figure")


def test_every_chart_of_a_real_run_shows_its_values_where_the_labels_say(page, viewed_run):
    steps, evaluations = viewed_run.metrics(), viewed_run.evaluations()
    keys = {key for row in steps + evaluations for key, value in row.items() if value is not None} - {"step"}
    page.set_viewport_size({"width": 2400, "height": 4000})
    with viewing(viewed_run.path) as address:
        page.goto(address)
        assert len(keys) > 60
        for key in sorted(key for key in keys if not key.startswith("reward_stderr/")):
            chart = Chart(page, key)
            assert chart.has(chart.drawn["raw"][0], points(steps, key)), key
            assert chart.has(chart.drawn["rings"], points(evaluations, key)), key


@also_exported("show")
def test_the_figures_of_a_real_run_are_its_own_and_name_their_steps(page, show, viewed_run):
    steps, evaluations = viewed_run.metrics(), viewed_run.evaluations()
    show(viewed_run.path)
    expect(page.locator(".state h2")).to_have_text("Finished after step 4 of 4")

    def figure(name):
        return float(tile(page, name).locator("b").inner_text().split()[0])

    assert figure("Reward") == pytest.approx(statistics.fmean(row["reward"] for row in steps[2:]), rel=5e-4)
    assert figure("Held-out reward") == pytest.approx(evaluations[-1]["reward"], rel=5e-4)
    assert figure("Episodes trained on") == sum(each.step is not None for each in viewed_run.episodes())
    unit = 1000 if " ms" in tile(page, "Step time, median").locator("b").inner_text() else 1
    assert figure("Step time, median") == pytest.approx(unit * statistics.median(r["seconds"] for r in steps), rel=5e-3)
    expect(tile(page, "Reward")).to_contain_text("steps 3\N{EN DASH}4")
    expect(tile(page, "Held-out reward")).to_contain_text("step 4")
    # The part `judge` is all of its task's reward.
    assert points(steps, "reward/recall/judge") == points(steps, "reward/recall")
    titles = ["All tasks", "recall", "repair", "recall / judge", "repair / fixed", "repair / tidy"]
    expect(page.locator(".wide h3")).to_have_text(titles)


AWKWARD = {
    "cut_off": lambda step: (step % 5) / 40,
    "reward": lambda step: 0.42 + 0.01 * (step % 7),
    "nearly_one": lambda step: 1 + 1e-7 * (step % 3),
    "tiny": lambda step: 3.1e-9 * step,
    "huge": lambda step: 1e30 * (step - 7),
    "tokens": lambda step: 1_250_000 + 17 * step,
    "negative": lambda step: -0.003 - 1e-5 * step,
    "zero": lambda step: 0,
    "count": lambda step: 64,
    "lr": lambda step: 3e-6,
    "noisy_constant": lambda step: 0.1 * step / step * 3,
    "gaps": lambda step: [1.5, math.nan, None, math.inf][step % 4],
}


def test_awkward_values_get_true_labels_and_a_constant_is_flat(page, tmp_path):
    path = run_with(tmp_path / "run", 40, lambda step: {key: value(step) for key, value in AWKWARD.items()})
    with viewing(path) as address:
        page.goto(f"{address}#overview?smooth=7")
        charts = {key: Chart(page, key) for key in AWKWARD}
    for key, chart in charts.items():
        values = [(step, AWKWARD[key](step)) for step in range(1, 41)]
        assert chart.has(chart.drawn["raw"][0], [(s, v) for s, v in values if v is not None and math.isfinite(v)]), key
    assert charts["cut_off"].y.labels == ["0.00", "0.05", "0.10"]
    assert charts["reward"].y.labels == ["0.42", "0.44", "0.46", "0.48"]
    for key in ("lr", "count", "zero", "noisy_constant"):
        assert len({y for _, y in charts[key].drawn["smooth"][0]}) == 1, key

    def average(step):
        weights = [(6 / 7) ** (step - earlier) for earlier in range(1, step + 1)]
        return statistics.fmean([AWKWARD["reward"](earlier) for earlier in range(1, step + 1)], weights)

    assert charts["reward"].has(charts["reward"].drawn["smooth"][0], [(step, average(step)) for step in range(1, 41)])


def test_a_long_curve_keeps_its_spike(page, tmp_path):
    with closing(SegmentWriter(new_run(tmp_path / "run") / "journal")) as writer:
        for step in range(1, 20_001):
            writer.append(Kind.STEP, pack({"metrics": {"step": step, "grad_norm": 90.0 if step == 12_345 else 1.0}}))
    with viewing(tmp_path / "run") as address:
        page.goto(address)
        expect(page.locator(".chart-latest")).to_have_text("1 step 20,000")
        chart = Chart(page, "grad_norm")
    [line] = chart.drawn["raw"]
    assert len(line) < 1000 and chart.has([min(line, key=lambda place: place[1])], [(12_345, 90)])


@also_exported("show")
def test_numbers_are_written_truthfully(page, show, tmp_path):
    times = [2.12, 2.5, 9.0, 1.0]
    with writing(path := new_run(tmp_path / "run", seed=2**53 + 1)) as journal:
        for step, seconds in enumerate(times, 1):
            members = [episode(f"g{step}", 0, example={"ticket": 12345678901234567891})]
            add_step(journal, step, members, seconds=seconds, reply_tokens=999.7)
    show(path)
    expect(tile(page, "Step time, median").locator("b")).to_have_text("2.31 s")
    expect(page.locator("[data-metric=reply_tokens] .chart-latest")).to_have_text("999.7 step 4")
    written = {
        "number(0.99999)": "1.000",
        "number(0.1 + 0.2)": "0.3",
        "number(9999.7)": "10,000",
        "number(1234.5678)": "1,235",
        "number(-123456789)": "-123,456,789",
        "number(0.00099999)": "0.001000",
        "number(1.25e-6)": "1.25e-6",
        "number(1e30)": "1e30",
        "number(-0)": "0",
        "number(NaN)": "\N{EN DASH}",
        "number(parseJson('[12345678901234567891]')[0])": "12,345,678,901,234,567,891",
        "asText(parseJson('[-12345678901234567891]')[0])": "-12345678901234567891",
        "asText(parseJson('[0.12345678901234568,12345678901234567891]')[0])": "0.12345678901234568",
        "duration(0.00042)": "0.42 ms",
        "duration(0.9997)": "1.00 s",
        "duration(179.6)": "3 min",
        "duration(3599.7)": "1 h",
        "duration(11520)": "3 h 12 min",
        "duration(198000)": "2 d 7 h",
        "percent(0.999)": ">99%",
        "percent(0.001)": "<1%",
    }
    assert {code: page.evaluate(code) for code in written} == written
    assert "12345678901234567891" in page.evaluate('asText(parseJson(\'{"a":{"b":12345678901234567891}}\'))')
    tab(page, "Settings")
    expect(page.locator("tr", has_text="seed").locator("td")).to_have_text("9007199254740993")


def test_runs_are_overlaid_and_diagnosed(page, tmp_path):
    with writing(cut := new_run(tmp_path / "cut", tasks=TASKS)) as journal:
        for step in range(1, 21):
            add_step(journal, step, reward=1.5, **CUT_OFF)
        journal.add_evaluation({"step": 20, "reward": 0.75})
        journal.add_end(20)
    with viewing(run_of(tmp_path / "plain", 12, tasks=TASKS), cut) as address:
        page.goto(address)
        expect(page.locator(".finding", has_text="max_tokens")).to_contain_text("truncated_replies/maths")
        expect(page.locator("[data-metric='replies/maths']")).to_have_count(1)
        chart = Chart(page, "reward")
        until(lambda: places_of(FIRST_RUN, chart.area) and places_of(SECOND_RUN, chart.area))
        page.mouse.move(chart.x.pixel(20), chart.y.pixel(1))
        expect(page.locator("#tip")).to_have_text("Step 20cut1.5cut, held out0.75")
        page.locator("#runs button", has_text="cut").click()
        until(lambda: not places_of(SECOND_RUN, chart.area))
        expect(page.locator("[data-metric='replies/maths']")).to_have_count(0)  # Only the hidden run has it.
        page.locator("#theme").click()
        page.reload()
        expect(page.locator("#runs [aria-pressed=false]")).to_contain_text("cut")
        until(lambda: places_of(FIRST_RUN_IN_THE_DARK, Chart(page, "reward").area))


def test_a_forks_start_its_best_model_its_early_end_and_logged_metrics_are_shown(page, show, tmp_path):
    with writing(path := new_run(tmp_path / "run", steps=50)) as journal:
        for step, held_out in enumerate([0.2, 0.4, 0.9, 0.7, 0.6], 1):
            add_step(journal, step, **{"log/maths/lines": step, "algorithm/advantage/spread": 0.5})
            journal.add_evaluation({"step": step, "reward": held_out, "reward/maths": held_out})
            if step == 2:
                journal.add_fork("/runs/parent", 2)
        journal.add_end(5, EarlyEnd("patience", "Two evaluations brought no gain."))
    RunFolder(path).best_path.mkdir()
    write_score(RunFolder(path).best_path, HeldOutScore(3, 0.9))
    show(path)
    expect(page.locator(".state h2")).to_have_text("Finished early by patience, after step 5 of 50")
    expect(page.locator(".state")).to_contain_text(
        "Two evaluations brought no gain.Forked from /runs/parent at step 2."
    )
    expect(tile(page, "Best model kept")).to_have_text("0.9 step 3by held-out reward")
    chart = Chart(page, "reward")
    assert chart.has(chart.drawn["best"], [(3, 0.9)])
    assert chart.drawn["events"] == [["fork", pytest.approx(chart.x.pixel(2), abs=0.1)]]
    for section, title in [("Logged by agents", "maths / lines"), ("Logged by the algorithm", "advantage / spread")]:
        expect(page.locator(".metric-section", has_text=section).locator("h3")).to_have_text([title])


def test_each_view_has_an_address_that_survives_reload_back_and_forward(page, show, viewed_run):
    show(viewed_run.path)
    page.get_by_label("Filter metrics").fill("reward/repair")
    expect(page.locator("[data-metric]:visible h3").first).to_have_text("repair")
    chart = Chart(page, "reward/repair")
    middle = chart.drawn["y"][1]["tick"][1]
    page.mouse.move(chart.x.pixel(2.2), middle)
    page.mouse.down()
    page.mouse.move(chart.x.pixel(3.8), middle)
    page.mouse.up()
    page.reload()
    expect(page.get_by_label("Filter metrics")).to_have_value("reward/repair")
    expect(page.locator("[data-metric=loss]")).to_be_hidden()
    chart = Chart(page, "reward/repair")
    assert chart.x.labels == ["2", "3", "4"]

    page.mouse.click(chart.x.pixel(4), chart.drawn["y"][1]["tick"][1])
    played = [each for each in viewed_run.episodes() if (each.task, each.step) == ("repair", 4)]
    expect(page.locator("#count")).to_have_text(f"{len(played)} episodes")
    tab(page, "Timeline")
    page.get_by_role("spinbutton", name="Step").fill("2")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#timeline\?step=2$"))
    tab(page, "Overview")
    expect(page.get_by_role("button", name="Zoomed to steps 2\N{EN DASH}4")).to_be_visible()

    page.go_back()
    page.reload()
    expect(page.get_by_role("spinbutton", name="Step")).to_have_value("2")
    for _ in range(4):
        page.go_back()
    until(lambda: Chart(page, "reward/repair").x.labels == ["0", "1", "2", "3", "4"])
    page.go_forward()
    until(lambda: Chart(page, "reward/repair").x.labels == ["2", "3", "4"])


def test_an_address_that_makes_no_sense_shows_the_run_and_says_what_is_wrong(page, show, tmp_path):
    show(run_of(tmp_path / "run", 3))
    page.goto(page.url + "#nowhere?run=other&from=x&to=1&smooth=-3&hide=9")
    expect(page.locator("#alerts")).to_have_text("The address is of a run named other, which is not here. This is run.")
    assert Chart(page, "reward").x.labels == ["1", "2", "3"]


def test_a_page_never_shows_the_figures_of_another_run_that_took_its_port(browser, tmp_path):
    with closing(browser.new_page()) as page:  # Its requests are refused, which the usual page takes for a fault.
        with viewing(run_of(tmp_path / "first", 2)) as address:
            page.goto(address)
            expect(page.locator(".state h2")).to_contain_text("step 2")
        with viewing(run_of(tmp_path / "second", 7), port=urlsplit(address).port) as other:
            expect(page.locator("#alerts")).to_contain_text("Another viewer now has this port")
            expect(page.locator("#runs")).to_contain_text("first")
            expect(page.locator(".state h2")).to_contain_text("step 2")
            page.goto(other)
            expect(page.locator("#runs")).to_contain_text("second")
            expect(page.locator(".state h2")).to_contain_text("step 7")


def test_runs_of_format_1_are_compared_by_what_they_recorded(page, show, viewed_run, tmp_path):
    paths = [run_of(tmp_path / name, 1, lr=lr) for name, lr in [("a", 0.25), ("b", 0.5)]]
    for path in paths:
        identity = {"tasks.repair.data": f"4 examples with the digest {path.name * 12}"}
        (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | {"identity": identity}))
    show(*paths)
    tab(page, "Settings")
    expect(page.locator("tr.differs th")).to_have_text(["lrdiffers", "tasks.repair.data (sampled)differs"])
    expect(page.locator("tr.differs").first.locator("td")).to_have_text(["0.25", "0.5"])
    expect(page.locator("main")).to_contain_text("an abacus")
    show(paths[0], viewed_run.path)
    tab(page, "Settings")
    digests = page.locator(".card", has_text="Model, data and code")
    expect(digests).to_contain_text("tasks.repair.data (sampled)")
    expect(digests).to_contain_text("tasks.repair.data (contents)")


def test_a_warm_start_leads_with_its_loss(page, tmp_path):
    with viewing(run_with(tmp_path / "run", 1, lambda _: {"loss": 2.5, "reward": 1.0}, loss="supervised")) as address:
        page.goto(address)
        expect(page.locator(".wide h3")).to_have_text(["loss"])
        expect(tile(page, "Loss")).to_have_text("2.5 step 1")


@also_exported("show")
def test_text_stays_text(page, show, tmp_path):
    with writing(path := new_run(tmp_path / "<i>run", model=MARKUP)) as journal:
        add_step(journal, 1, [episode("g1", 0, task=MARKUP)], **{MARKUP: 1.0, "constructor": 2.0})
        journal.add_stop("error", MARKUP)
    show(path)
    expect(page.locator(".state-message")).to_have_text(MARKUP)
    expect(page.locator("h3", has_text=MARKUP).first).to_be_visible()
    tab(page, "Settings")
    expect(page.locator("td", has_text=MARKUP)).to_be_visible()
    page.goto(page.url.replace("#settings", "#timeline?episode=g1.0"))
    page.locator(".timeline-slowest[data-drawn]").hover(position={"x": 40, "y": 10})
    expect(page.locator("#tip b")).to_have_text(f"g1.0 · {MARKUP}")
    assert page.locator("#injected").count() == 0


def test_a_phone_needs_no_sideways_scrolling(page, viewed_run):
    page.set_viewport_size({"width": 390, "height": 800})
    with viewing(viewed_run.path) as address:
        for name, drawn in [
            ("overview", ".chart svg"),
            ("timeline", ".timeline-all[data-drawn]"),
            ("settings", ".settings td"),
        ]:
            page.goto(f"{address}#{name}")
            page.locator(drawn).first.wait_for()
            assert page.evaluate("document.documentElement.scrollWidth") == 390, name
