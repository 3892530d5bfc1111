"""The viewer in Chromium. Every test also fails on an error in the page, or a request to anywhere else."""

import signal
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from integration.viewing import DEADLINE_SECONDS, places_of, tab, until
from monitor.journals import (
    BEGAN,
    CUT_OFF,
    MARKUP,
    TASKS,
    add_step,
    episode,
    new_run,
    picture,
    run_of,
    seeing,
    viewing,
    writing,
)
from rollwright.store.journal import JournalWriter

FIRST_RUN, SECOND_RUN, ENVIRONMENT, LEARNING = (
    (0x4F, 0x5B, 0xD5),
    (0xE0, 0x7B, 0x1A),
    (0x1F, 0xB3, 0x91),
    (0xB0, 0x4F, 0xC4),
)


def test_runs_are_overlaid_diagnosed_and_compared(page, tmp_path):
    with writing(cut := new_run(tmp_path / "cut", lr=0.5, tasks=TASKS)) as journal:
        for step in range(1, 21):
            add_step(journal, step, reward=1.5, loss=float("nan") if step == 3 else 1.0, **CUT_OFF)
        journal.add_evaluation({"step": 20, "reward": 0.75})
        journal.add_end(20)
    with viewing(run_of(tmp_path / "plain", 12, lr=0.25, tasks=TASKS), cut) as address:
        page.goto(address)
        expect(page.locator(".wide h3")).to_have_text(["All tasks", "code", "maths"])
        expect(page.locator("#diagnosis")).to_contain_text("max_tokens")
        expect(page.locator("#runs button")).to_have_text(["plainlive", "cutfinished"])
        chart = page.locator("[data-metric=reward] [data-drawn]")
        until(lambda: places_of(FIRST_RUN, chart) and places_of(SECOND_RUN, chart))
        chart.hover(position={"x": chart.bounding_box()["width"] - 16, "y": 100})
        expect(page.locator("#tip")).to_have_text("Step 20cut1.5cut, evaluation0.75")
        tab(page, "Settings")
        expect(page.locator("tr.differs")).to_have_text(["lr0.250.5"])
        expect(page.locator("main")).to_contain_text("an abacus")
        tab(page, "Overview")
        page.locator("#runs button", has_text="cut").click()
        until(lambda: not places_of(SECOND_RUN, chart))
        page.locator("#theme").click()
        until(lambda: places_of((0x87, 0x92, 0xFF), chart))


def test_the_command_follows_a_live_run_from_before_its_first_step(page, tmp_path):
    path = new_run(tmp_path / "run")
    command = [Path(sys.executable).with_name("rollwright"), "view", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, writing(path) as journal:
        try:
            page.goto(next(word for word in process.stderr.readline().split() if word.startswith("http")))
            expect(page.locator("#diagnosis")).to_contain_text("It begins with the first step")
            tab(page, "Timeline")
            expect(page.get_by_text("No episode has finished yet")).to_be_visible()
            add_step(journal, 1)
            expect(page.get_by_text("4 episodes in")).to_be_visible()
            tab(page, "Episodes")
            expect(page.locator(".row")).to_have_count(4)
            journal.add_episode(episode("g2", 0), "train")
            page.locator(".row[value='g2.0']").click()
            expect(page.locator(".group")).to_contain_text("not trained on")
            add_step(journal, 2)
            expect(page.locator(".group")).to_contain_text("trained in step 2")
            expect(page.locator(".row")).to_have_count(8)
            tab(page, "Overview")
            expect(page.locator(".tiles b").first).to_have_text("2")
            process.send_signal(signal.SIGINT)
            assert process.wait(DEADLINE_SECONDS) == 0
            expect(page.locator("#alerts")).to_contain_text("does not answer")
        finally:
            process.kill()


def test_the_timeline_zooms_and_leads_to_an_episode(page, show, tmp_path):
    clock = count(BEGAN + 18, 5).__next__  # Steps end where their episodes do, and not years after.
    with closing(JournalWriter(new_run(tmp_path / "run") / "journal", clock)) as journal:
        for step in range(1, 7):
            add_step(journal, step)
    show(tmp_path / "run")
    tab(page, "Timeline")
    expect(page.locator(".key", has_text="sampling")).to_have_text("sampling 40%")
    lanes = page.locator(".lanes[data-drawn]")
    until(lambda: places_of(ENVIRONMENT, lanes) and places_of(LEARNING, page.locator(".learner")))
    before = places_of(ENVIRONMENT, lanes)
    spot = {"x": before[0][0] + 8, "y": before[0][1] + 4}
    lanes.hover(position=spot)
    expect(page.locator("#tip")).to_contain_text("g1.0 · code")
    page.mouse.wheel(0, -400)
    until(lambda: page.evaluate("app.tab.range.end - app.tab.range.start") < 50)
    lanes.click(position=spot)
    expect(page.locator(".episode[aria-current] h3")).to_have_text("g1.0")


def test_episodes_are_filtered_searched_and_coloured(page, show, tmp_path):
    show(run_of(tmp_path / "run", 5))
    tab(page, "Episodes")
    expect(page.locator("#count")).to_have_text("20 episodes")
    page.get_by_label("Task").select_option("maths")
    page.get_by_label("Order").select_option("worst")
    expect(page.locator(".row b:last-child")).to_have_text(["0"] * 4 + ["1"] * 4)
    page.get_by_placeholder("Search replies").fill("ANSWER 2-1")
    expect(page.locator("#count")).to_have_text("1 found in 8 episodes")
    page.locator(".row").click()
    expect(page.locator(".episode h3")).to_have_text(["g2.0", "g2.1", "g2.2", "g2.3"])
    expect(page.locator(".episode[aria-current] pre")).to_have_text(["look", "a tool's result", "answer 2-1"])

    def colours(colouring, member):
        page.get_by_role("button", name=colouring, exact=True).click()
        tokens = page.locator(".episode").nth(member).locator(".token")
        return set(tokens.evaluate_all("(all) => all.map((token) => getComputedStyle(token).backgroundColor)"))

    assert [len(colours(name, 0)) for name in ("Log-probability", "Version", "Advantage")] == [4, 2, 1]
    assert colours("Advantage", 0) == colours("Advantage", 2) != colours("Advantage", 1)


def test_images_stand_in_their_messages(page, show, tmp_path):
    with writing(path := new_run(tmp_path / "run")) as journal:
        example = {"photo": Image.new("RGB", (64, 48), ENVIRONMENT), "path": "/a/photo.png"}
        files = [picture(SECOND_RUN), picture(LEARNING, kind="TIFF")]
        add_step(journal, 1, [seeing("g1", index, file, example=example) for index, file in enumerate(files)])
    show(path)
    tab(page, "Episodes")
    first, second = page.locator(".episode").first, page.locator(".episode").last
    until(lambda: places_of(SECOND_RUN, first) and places_of(LEARNING, second))
    expect(first.locator("pre")).to_have_text(["look", "the screen", "done"])
    page.get_by_text("Example", exact=True).click()
    page.locator("details .thumbnail").click()
    until(lambda: len(places_of(ENVIRONMENT, page.locator("dialog"))) > 10 * 64 * 48)


def test_a_warm_start_leads_with_its_loss_and_has_no_probabilities_to_colour(page, tmp_path):
    with writing(path := new_run(tmp_path / "run", loss="supervised")) as journal:
        given = episode("g1", 0)
        for turn in given.turns:
            turn.logprobs, turn.versions = [], []
        add_step(journal, 1, [given], loss=2.5)
    with viewing(path) as address:
        page.goto(address)
        expect(page.locator(".wide h3")).to_have_text(["loss"])
        expect(page.locator(".tiles")).to_contain_text("Loss, last steps2.5")
        tab(page, "Episodes")
        expect(page.locator(".reply pre")).to_have_text(["look", "done"])
        assert page.locator(".token, .choice").count() == 0


def test_text_stays_text(page, show, tmp_path):
    with writing(path := new_run(tmp_path / "<i>run", tokenizer=False, model=MARKUP)) as journal:
        odd = episode("g1", 0, MARKUP + "\ud800", MARKUP, example={"innerHTML": MARKUP}, reason=MARKUP)
        odd.turns[0].messages[0]["content"] = {"innerHTML": MARKUP}
        add_step(journal, 1, [odd], **{MARKUP: 1.0, "loss": float("nan")})
    show(path)
    expect(page.locator("h3", has_text=MARKUP).first).to_be_visible()
    tab(page, "Settings")
    expect(page.locator("td", has_text=MARKUP)).to_be_visible()
    tab(page, "Episodes")
    expect(page.locator(".reply pre").last).to_have_text(MARKUP + "\\ud800")
    expect(page.locator(".group")).to_contain_text("The tokenizer was not found")
    assert page.locator("#injected").count() == 0
