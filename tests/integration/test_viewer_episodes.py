"""What the Episodes tab shows in Chromium, from the server and from an exported file."""

import re
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace
from PIL import Image
from playwright.sync_api import expect

import rollwright as rw
from integration.test_released_runs import python, release  # noqa: F401
from integration.viewed_run import EVALUATED, HOSTILE, SCREEN_COLOUR, TICKET
from integration.viewing import also_exported, places_of, tab, until
from monitor.journals import MARKUP, add_step, episode, new_run, picture, run_of, seeing, viewing, writing
from monitor.long_episodes import PATCH, coding, result
from rollwright.monitor.viewer.page import export_html
from rollwright.monitor.viewer.run import open_runs
from rollwright.store.entries import Kind, strip_entry
from rollwright.store.segments import read_segment, replace_segment
from rollwright.types.episode import GROUP_OUTPUT

PHOTO_COLOUR = (0xE0, 0x7B, 0x1A)


def write_odd_run(path):
    """Markup in every field, an image in an example, a given reply, and held-out examples that change places."""
    with writing(new_run(path)) as journal:
        fields = {"example": {MARKUP: MARKUP, "innerHTML": MARKUP}, "info": {"innerHTML": MARKUP}, "output": MARKUP}
        odd = episode("g1", 0, MARKUP, MARKUP, reason=MARKUP, rewards={MARKUP: 1.0}, logged={MARKUP: 1.0}, **fields)
        odd.turns[0].messages[0].update(role=MARKUP, name=MARKUP, content={"innerHTML": MARKUP})
        odd.turns[1].tool_calls = [{"function": {"name": MARKUP, "arguments": MARKUP}}]
        odd.turns[1].reasoning = odd.turns[1].player = odd.turns[1].prefix = MARKUP
        photo = {"photo": Image.new("RGB", (64, 48), PHOTO_COLOUR), "path": "/a/photo.png"}
        given = episode("g1", 2)
        for turn in given.turns:
            turn.logprobs, turn.versions = [], []
        add_step(journal, 1, [odd, seeing("g1", 1, picture(SCREEN_COLOUR, kind="TIFF"), example=photo), given])
        for step, question in enumerate(["old", "new", "new"]):
            journal.add_episode(episode(f"eval{step}-0", 0, example={"q": question}, step=step), "eval")
    return path


@pytest.fixture(scope="module")
def paths(viewed_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    with writing(long := new_run(folder / "long")) as journal:
        add_step(journal, 1, [coding("g1", 0), coding("g1", 1, turns=4, reward=0.0)])
    return [viewed_run.path, long, write_odd_run(folder / "odd")]


@pytest.fixture(scope="module")
def served(paths):
    with viewing(*paths) as address:
        yield address


@pytest.fixture(scope="module")
def exported(paths, tmp_path_factory):
    export_html(open_runs(paths), file := tmp_path_factory.mktemp("export") / "runs.html")
    return file.as_uri()


@pytest.fixture
def visit(request, page):
    site = request.getfixturevalue(getattr(request, "param", "served"))
    return lambda **fields: page.goto(f"{site}#episodes?{urlencode(fields)}")


def troubled(run, trouble):
    """The episode that the fixture's trouble befell."""
    return next(each for each in run.episodes() if each.example["trouble"] == trouble and each.id.endswith(".1"))


def column(page, number):
    return page.locator(f".row > :nth-child({number})")


def listed_ids(page):
    return page.locator(".row > :first-child b")


def fold(page, title):
    return page.locator("details", has=page.locator(".fold-title", has_text=title))


def written(number):
    """To four digits, as a pattern that allows for zeros at the end."""
    return re.compile(rf"^{re.escape(f'{number:.4g}')}0*$")


def top_of(element):
    return element.bounding_box()["y"]


@also_exported("visit")
def test_the_list_filters_orders_and_says_why_an_episode_failed(page, visit, viewed_run):
    visit()
    expect(page.locator("#count")).to_have_text("50 episodes")
    page.locator(".row").nth(40).scroll_into_view_if_needed()
    page.get_by_label("Order").select_option("worst")
    expect(page.locator(".row").first).to_be_in_viewport()
    page.get_by_label("Task").select_option("recall")
    page.get_by_label("Split").select_option("train")
    rewards = sorted(each.reward for each in viewed_run.episodes() if each.task == "recall")
    expect(column(page, 5)).to_have_text(list(map(written, rewards)))
    expect(column(page, 2)).to_have_text(["recall"] * 16)

    errors = {"broken": "a patch must be text", "judge": "the judge cannot read this", "unplayed": "no such folder"}
    for trouble, error in errors.items():
        failed = troubled(viewed_run, trouble)
        [step] = {each.step for each in viewed_run.episodes() if each.group == failed.group} - {None}
        visit(status="failed", step=step)
        expect(page.locator(".row", has_text=failed.id).locator(".error")).to_have_text(
            re.compile(f"^TypeError.*{error}$")
        )
        expect(page.get_by_role("spinbutton", name="Step")).to_have_value(str(step))


def test_a_failed_episode_leads_with_its_exception_and_says_what_its_step_did_with_it(page, visit, viewed_run):
    broken, unplayed = troubled(viewed_run, "broken"), troubled(viewed_run, "unplayed")
    visit(episode=broken.id)
    expect(page.locator(".transcript > :first-child p")).to_have_text("TypeError: a patch must be text")
    expect(page.locator(".reason pre")).to_have_text(broken.reason)
    expect(page.locator(".episode-facts")).to_contain_text(f"Trained in step {broken.step}")
    expect(page.locator(".total")).to_have_text("Counts as0")
    visit(episode=unplayed.id)
    step = next(each.step for each in viewed_run.episodes() if each.group == unplayed.group and each.step)
    expect(page.locator(".episode-facts")).to_contain_text(f"Its group was trained in step {step}, without it")
    expect(page.locator(".notice")).to_have_text("The model gave no reply in this episode.")


def test_an_episode_reads_like_a_chat(page, visit, viewed_run):
    played = next(each for each in viewed_run.episodes() if each.task == "repair" and each.status == "ok")
    visit(episode=played.id)
    expect(page.locator(".speaker")).to_have_text(["system", "user", "Turn 1", "tool", "Turn 2", "tool", "Turn 3"])
    expect(page.locator(".call")).to_have_text(["run_testspathtests", "screenshot"])
    parts = [f"fixed{played.rewards['fixed']:g}", "tidy0.5", "turn rewards0.25", f"Reward{played.reward:g}"]
    expect(page.locator(".reward-part")).to_have_text(parts)
    expect(page.locator(".facts").nth(1)).to_contain_text("reward 0.25")
    sizes = [f"{len(turn.token_ids)} tokens after a prompt of {len(turn.prompt_ids)}" for turn in played.turns]
    expect(page.locator(".facts > :last-child")).to_have_text(sizes)
    expect(fold(page, "17 lines")).to_have_text("run_tests17 linescollected 15 items … 1 failed, 14 passed")
    until(lambda: places_of(SCREEN_COLOUR, page.locator(".thumbnail")))

    fold(page, "Reasoning").locator("summary").click()
    expect(page.locator(".reasoning")).to_have_text(played.turns[0].reasoning)
    page.get_by_role("button", name="Expand all").click()
    expect(fold(page, "17 lines").locator("pre")).to_have_text(played.turns[1].messages[-1]["content"])
    expect(fold(page, "Example").locator("dd").nth(1)).to_have_text(str(played.example["ticket"]))
    expect(fold(page, "Logged").locator("dl")).to_have_text("edits3")
    expect(fold(page, "Output").locator("pre")).to_have_text(played.output)
    expect(fold(page, "Notes").locator("dd").last).to_have_text("unchanged")
    assert "<tool_call>" not in page.locator(".transcript").text_content()
    page.get_by_role("button", name="Collapse all").click()
    expect(page.locator(".transcript details[open]")).to_have_count(0)


@also_exported("visit")
def test_the_exact_tokens_are_one_click_away(page, visit, viewed_run):
    from transformers import PreTrainedTokenizerFast

    decode = PreTrainedTokenizerFast.from_pretrained(viewed_run.model_path).decode
    played = next(each for each in viewed_run.episodes() if each.task == "repair" and each.status == "ok")
    turn = played.turns[0]
    visit(episode=played.id)
    page.get_by_role("button", name="Log-probability").click()
    tokens = page.locator(".tokens").first.locator(".token")
    expect(tokens).to_have_count(len(turn.token_ids))
    assert tokens.all_text_contents() == [decode(token) for token in turn.token_ids]
    chosen = turn.logprobs.index(min(turn.logprobs))
    tokens.nth(chosen).hover()
    values = [str(turn.token_ids[chosen]), written(turn.logprobs[chosen])]
    expect(page.locator("#tip span:last-child").nth(0)).to_have_text(values[0])
    expect(page.locator("#tip span:last-child").nth(1)).to_have_text(values[1])
    if page.url.startswith("http"):
        fold(page, "The whole prompt").last.locator("summary").click()
        expect(fold(page, "The whole prompt").last.locator("pre")).to_have_text(decode(played.turns[-1].prompt_ids))

    def colours(colouring, member):
        page.get_by_role("button", name=colouring, exact=True).click()
        expect(page.get_by_role("button", name=colouring, exact=True)).to_have_attribute("aria-pressed", "true")
        tokens = page.locator(".column").nth(member).locator(".tokens").first.locator(".token")
        expect(tokens.first).to_be_visible()
        return set(tokens.evaluate_all("(all) => all.map((token) => getComputedStyle(token).backgroundColor)"))

    visit(run="long", episode="g1.0", compare="group")
    assert [len(colours(name, 0)) for name in ("Log-probability", "Version", "Advantage")] == [4, 2, 1]
    assert colours("Advantage", 0) != colours("Advantage", 1)
    visit(run="odd", episode="g1.2", tokens="logprob")
    expect(page.locator(".tokens")).to_have_text(["look", "done"])
    expect(page.locator(".colour-scale")).to_have_count(0)


@also_exported("visit")
def test_every_attempt_is_shown_and_has_an_address(page, visit, viewed_run):
    slow = troubled(viewed_run, "timeout")
    visit(status="retried", text="timed out")
    expect(page.locator(".row", has_text=slow.id).locator("> :first-child")).to_have_text(
        [f"{slow.id}attempt 2", f"{slow.id}attempt 1"]
    )
    visit(episode=slow.id)
    expect(page.locator(".attempts button")).to_have_text(["1failed", "2failed", f"3{slow.reward:g}"])
    expect(page.locator(".reply")).to_have_count(3)
    page.locator(".attempts button").nth(1).click()
    page.reload()
    expect(page.locator(".attempts [aria-pressed=true]")).to_have_text("2failed")
    expect(page.locator(".reason p")).to_contain_text("The agent timed out after 3 s")
    expect(page.locator(".reply")).to_have_count(1)
    page.go_back()
    expect(page.locator(".reply")).to_have_count(3)
    visit(episode=slow.id, attempt=9)
    expect(page.locator(".episode-body")).to_contain_text(f"does not hold attempt 9 of {slow.id}.")


def assert_shows_each_message_once(page, played):
    """Of the fixture's agent `recall`."""
    asked = [f"Is card {number} red?" for number in range(1, 7)]
    expect(page.locator(".message pre")).to_have_text([played.turns[0].messages[0]["content"], *asked])
    expect(page.locator(".prose")).to_have_text([turn.text for turn in played.turns])
    expect(page.locator(".lineage")).to_have_text(
        [f"2 messages dropped from the promptof turn {n}" for n in range(1, 5)]
    )
    page.locator(".lineage summary").last.click()
    expect(page.locator(".dropped li")).to_have_text(
        [f"turn 4user{asked[3]}", f"turn 4assistant{played.turns[3].text}"]
    )


def test_an_agent_that_keeps_its_last_messages_shows_what_it_dropped(page, visit, viewed_run):
    played = next(each for each in viewed_run.episodes() if each.task == "recall")
    visit(episode=played.id)
    assert_shows_each_message_once(page, played)


@also_exported("visit")
def test_a_search_marks_its_hit_and_opens_the_fold_that_it_is_in(page, visit, viewed_run):
    judged, retried = troubled(viewed_run, "judge"), troubled(viewed_run, "retried")
    visit()
    for text, found in [("JUDGE CANNOT", judged.id), ("server hung up", retried.id)]:
        page.get_by_label("Search").fill(text)
        expect(listed_ids(page)).to_have_text([found])
        expect(page.locator(".row mark")).to_have_text(text.lower())
    for text, count, title in [(str(TICKET + 10), 6, "Example"), ("patch for Mend ticket 11", 6, "Output")]:
        page.get_by_label("Search").fill(text)
        expect(page.locator(".row mark")).to_have_text([text] * count)
        expect(page.locator("#count")).to_have_text(f"{count} found in 50 episodes")
        page.locator(".row").first.click()
        expect(fold(page, title).locator("mark")).to_be_in_viewport()
        expect(page.locator(".transcript details[open]")).to_have_count(1)
        page.get_by_role("link", name="← List").click()

    visit(text="deck: 7010")
    page.locator(".row").first.click()
    expect(page.locator("mark.current")).to_have_text("deck")

    visit(run="long", text="trip[72-333]")
    page.locator(".row").click()
    expect(page.locator("mark.current")).to_be_in_viewport()
    expect(page.locator(".outline [aria-current] .muted")).to_have_text("74")
    page.get_by_label("Find").fill("revision 9")
    expect(page.locator("#hits")).to_have_text("Hit 1 of 2")
    page.get_by_label("Find").press("Enter")
    expect(page.locator("pre", has=page.locator("mark.current"))).to_have_text(result(95, 400))
    expect(page.locator("mark.current")).to_be_in_viewport()


def test_a_long_episode_is_folded_and_keeps_its_score_and_its_labels_in_sight(page, visit):
    visit(run="long", episode="g1.0")
    transcript = page.locator(".transcript")
    expect(page.locator(".outline-turn")).to_have_count(100)
    assert transcript.bounding_box()["width"] > 900
    assert len(transcript.text_content()) < 50_000  # Of nearly two million letters.
    page.locator(".outline-turn").nth(61).click()
    expect(page.get_by_text("Turn 62", exact=True)).to_be_in_viewport()
    page.keyboard.press("e")
    assert len(transcript.text_content()) > 1_500_000
    turn = page.locator(".turn").nth(61)
    expect(turn.locator(".result pre")).to_have_text(result(60, 400))
    transcript.hover()
    page.evaluate("() => new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")
    page.mouse.wheel(0, 3000)
    until(lambda: top_of(turn) < -2000)
    for label in (turn.locator(".result .speaker span"), turn.locator(".result summary"), page.locator(".total")):
        expect(label).to_be_in_viewport(ratio=0.9)
    turn.locator(".result summary").click()
    expect(page.get_by_text("Turn 62", exact=True)).to_be_in_viewport()
    assert page.locator(".turn").nth(3).locator(".reply dd").last.text_content() == PATCH

    page.keyboard.press("c")
    page.keyboard.press("t")
    expect(turn.locator(".token").first).to_be_in_viewport()
    assert page.locator(".token").count() < 5000  # Of over 18,000.


def test_branches_are_drawn_as_a_tree(page, visit):
    visit(run="long", episode="g1.0")
    notes = ["A new conversation, with nothing of the earlier ones.", "Goes on from turn 5."]
    expect(page.locator(".lineage")).to_have_text(
        [*notes, "Goes on from turn 9. Has 16 messages of the prompt of turn 10."]
    )
    nodes = [node.bounding_box()["x"] for node in page.locator(".outline circle").all()[:12]]
    assert [number for number, x in enumerate(nodes, 1) if x > nodes[0]] == [6, 7, 10]
    page.locator(".turn-link").first.click()
    expect(page.locator(".turn[aria-current] .speaker b")).to_have_text("Turn 5")


def test_the_keyboard_moves_about_and_a_reload_comes_back_to_the_same_view(page, visit):
    visit(run="long", order="oldest", task="code")
    expect(listed_ids(page)).to_have_text(["g1.0", "g1.1"])
    for key in ("j", "Enter"):
        page.keyboard.press(key)
    title, turn = page.locator(".episode-head h2"), page.locator(".turn[aria-current] .speaker b")
    expect(title).to_have_text("g1.0")
    for key in "j" * 21 + "k":
        page.keyboard.press(key)
    page.reload()
    expect(turn).to_have_text("Turn 21")
    expect(turn).to_be_in_viewport()
    for key, shown in [("l", "g1.1"), ("p", "g1.0"), ("n", "g1.1"), ("h", "g1.0")]:
        page.keyboard.press(key)
        expect(title).to_have_text(shown)
    page.keyboard.press("Escape")
    expect(page.locator(".row").first).to_be_focused()
    expect(page.get_by_label("Task")).to_have_value("code")
    expect(page.get_by_label("Order")).to_have_value("oldest")


def test_a_group_is_compared_with_its_prompt_shown_once(page, visit, viewed_run):
    group = troubled(viewed_run, "broken").group
    members = sorted((each for each in viewed_run.episodes() if each.group == group), key=lambda each: each.id)
    visit(episode=members[0].id)
    page.get_by_role("button", name="Compare group").click()
    expect(page.locator(".column h3")).to_have_text([each.id for each in members])
    expect(page.locator(".column .score")).to_have_text([written(each.reward) for each in members])
    expect(page.locator(".column .turn:last-child .prose")).to_have_text([each.answer for each in members])
    expect(page.locator(".episode-body").get_by_text("You mend code.")).to_have_count(1)
    page.locator(".chips button").nth(2).click()
    page.reload()
    expect(page.locator(".column h3")).to_have_text([members[place].id for place in (0, 1, 3)])


@also_exported("visit")
def test_a_held_out_example_is_seen_across_evaluations(page, visit, viewed_run):
    same = sorted((each for each in viewed_run.episodes("eval") if each.task == "recall"), key=lambda each: each.id)
    visit(episode=same[3].id)
    page.get_by_role("button", name="Across evaluations").click()
    expect(page.locator(".column h3")).to_have_text([f"Step {step}" for step in EVALUATED])
    expect(page.locator(".column .score")).to_have_text([written(each.reward) for each in same[1::2]])
    expect(page.locator(".column .prose")).to_have_text([turn.text for each in same[1::2] for turn in each.turns])
    expect(page.locator(".evaluation button")).to_have_text([written(each.reward) for each in same])
    means = [float(text.removeprefix("mean ")) for text in page.locator(".average").all_text_contents()]
    assert means == pytest.approx([row["reward/recall"] for row in viewed_run.evaluations()], abs=1e-4)

    visit(run="odd", episode="eval2-0.0", compare="evaluations")
    expect(page.locator(".column h3")).to_have_text(["Step 1", "Step 2"])
    expect(page.locator(".chips")).to_contain_text("1 evaluation in which another example had this one's place")


@also_exported("visit")
def test_images_stand_in_their_messages_and_examples(page, visit):
    visit(run="odd", episode="g1.1")
    until(lambda: places_of(SCREEN_COLOUR, page.locator(".result")))
    fold(page, "Example").locator("summary").click()
    expect(page.locator("dd")).to_have_text(["[image]", "/a/photo.png"])
    page.locator("details .thumbnail").click()
    until(lambda: len(places_of(PHOTO_COLOUR, page.locator("dialog"))) > 10 * 64 * 48)


@also_exported("visit")
def test_text_stays_text(page, visit, viewed_run):
    def assert_harmless(text, times):
        until(lambda: page.locator(".episodes").text_content().count(text) >= times)
        assert page.locator("#injected").count() == 0

    visit(text=HOSTILE)
    assert_harmless(HOSTILE, sum(HOSTILE in each.answer for each in viewed_run.episodes()) or 1)
    visit(run="odd")
    assert_harmless(MARKUP, 3)
    for fields in ({}, {"tokens": "logprob"}, {"compare": "group", "find": "<b id"}):
        visit(run="odd", episode="g1.0", **fields)
        page.reload()
        expect(page.locator(".transcript").first).to_be_visible()
        page.keyboard.press("e")
        assert_harmless(MARKUP, 15)
    visit(episode=MARKUP, attempt=MARKUP, step=MARKUP, order="constructor", tokens="constructor")
    expect(page.locator(".episode-body")).to_contain_text(f"does not hold attempt {MARKUP} of {MARKUP}")
    assert_harmless(MARKUP, 2)


def test_on_a_live_run_a_list_grows_and_keeps_the_readers_place_and_focus(page, tmp_path):
    with viewing(path := run_of(tmp_path / "run", 20)) as address, writing(path) as journal:
        page.goto(f"{address}#episodes")
        row = page.locator(".row", has_text="g14.2")
        row.focus()
        top = top_of(row)
        add_step(journal, 21)
        expect(listed_ids(page).first).to_have_text("g21.3")
        expect(row).to_be_focused()
        assert top_of(row) == top
        row.press("Enter")
        expect(page.locator(".episode-head h2")).to_have_text("g14.2")
        page.keyboard.press("Escape")
        expect(row).to_be_focused()
        assert top_of(row) == top
        page.locator(".row").last.scroll_into_view_if_needed()
        expect(page.locator(".row")).to_have_count(84)

        page.get_by_label("Status").select_option("ok")
        page.get_by_label("Search").fill("rare word")
        expect(page.locator("#count")).to_have_text("0 found in 84 episodes")
        journal.add_episode(rare := episode("g22", 0, "a rare word"), "train")
        expect(listed_ids(page)).to_have_text(["g22.0"])
        journal.add_group("g22", [replace(rare, status="filtered")], [], "train", dropped=False)
        expect(page.locator("#count")).to_have_text("0 found in 84 episodes")
        expect(page.get_by_label("Search")).to_be_focused()


def test_on_a_live_run_an_open_episode_gets_its_news_and_keeps_its_folds(page, tmp_path):
    with viewing(path := new_run(tmp_path / "run", tokenizer=False)) as address, writing(path) as journal:
        page.goto(f"{address}#episodes?episode=g1.0&turn=20")
        expect(page.locator(".episode-body")).to_have_text("This run does not hold g1.0.")
        journal.add_episode(first := coding("g1", 0, turns=30, lines=20, reward=None), "train")
        expect(page.locator(".episode-facts")).to_contain_text("Not trained on so far")
        summary = page.locator(".turn").nth(19).locator(".result summary")
        summary.click()
        top = top_of(summary)
        journal.add_episode(second := episode("g1", 1), "train")
        journal.add_group(
            "g1", [replace(first, reward=0.75, output=f"{GROUP_OUTPUT}judged"), second], [], "train", dropped=False
        )
        journal.add_step({"step": 1}, {"g1.0": [-0.125] * 30})
        expect(page.locator(".episode-facts")).to_contain_text("Trained in step 1")
        expect(page.locator(".chips button")).to_have_text(["00.75", "11"])
        expect(fold(page, "Output")).to_contain_text("judged")
        expect(page.locator(".facts").nth(19)).to_contain_text("advantage -0.125")
        expect(summary).to_be_focused()
        assert abs(top_of(summary) - top) < 1 and page.locator(".result details[open]").count() == 1
        page.keyboard.press("t")
        expect(page.locator(".notice")).to_contain_text("The tokenizer was not found")
        expect(summary).to_be_in_viewport()
        tab(page, "Settings")
        tab(page, "Episodes")
        expect(summary).to_be_in_viewport()

        journal.add_episode(episode("eval0-0", 0, step=0, example={}), "eval")
        page.goto(f"{address}#episodes?episode=eval0-0.0&compare=evaluations")
        page.get_by_role("button", name="Across evaluations").focus()
        for step, index in [(0, 1), (1, 0)]:
            journal.add_episode(episode(f"eval{step}-0", index, step=step, example={}), "eval")
        expect(page.locator(".evaluation")).to_have_text(["Step 0 mean 0.501", "Step 1 0"])
        expect(page.locator(".column h3")).to_have_text(["Step 0", "Step 1"])
        expect(page.get_by_role("button", name="Across evaluations")).to_be_focused()


def test_a_flood_of_new_episodes_waits_until_the_reader_asks_for_it(page, tmp_path):
    with viewing(path := run_of(tmp_path / "run", 1)) as address, writing(path) as journal:
        page.goto(f"{address}#episodes")
        page.locator(".row").first.focus()
        page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")  # It does not poll meanwhile.
        add_step(journal, 2, [episode("g2", index) for index in range(560)])
        page.evaluate("app.tab.refresh()")
        expect(page.locator("#count")).to_have_text("564 episodes")
        expect(page.get_by_role("button", name="Show new episodes")).to_be_visible()
        add_step(journal, 3)
        page.evaluate("app.tab.refresh()")
        expect(page.locator("#count")).to_have_text("568 episodes")
        expect(listed_ids(page)).to_have_text(["g1.3", "g1.2", "g1.1", "g1.0"])
        page.get_by_role("button", name="Show new episodes").click()
        expect(listed_ids(page).first).to_have_text("g3.3")


def test_a_count_from_before_the_journal_was_all_read_says_so(page, tmp_path):
    with viewing(run_of(tmp_path / "run", 2)) as address:
        held = []
        page.route("**/indexed?*", lambda route: held.append(route))
        page.goto(f"{address}#episodes")
        expect(page.locator("#count")).to_have_text("0 episodes · reading the journal, 0%")
        page.route("**/episodes?*", lambda route: held.append(route))
        until(lambda: page.evaluate("true") and held)
        held.pop().continue_()
        until(lambda: page.evaluate("true") and held)  # The page now knows that all is read, and asks for the list.
        assert page.locator("#count").inner_text() == "0 episodes · reading the journal, 0%"
        expect(page.get_by_text("No episode has finished yet")).to_be_hidden()
        held.pop().continue_()
        expect(page.locator("#count")).to_have_text("8 episodes")


def test_keep_detail_strips_episodes_under_a_reader_and_the_page_says_so(page, tmp_path):
    path = run_of(tmp_path / "run", 2)
    with viewing(path) as address:
        page.goto(f"{address}#episodes?episode=g1.1")
        expect(page.locator(".prose")).to_have_text(["look", "answer 1-1"])
        frames = list(read_segment(path / "journal", 1))
        stripped = [(kind, strip_entry(kind, data) if kind == Kind.TRAIN_EPISODE else data) for kind, data in frames]
        replace_segment(path / "journal", 1, stripped)
        page.keyboard.press("t")
        expect(page.locator(".notice")).to_contain_text("removed to save space, as keep_detail asks")
        expect(page.locator(".prose")).to_have_text(["look", "answer 1-1"])
        page.keyboard.press("l")
        expect(page.locator(".episode-facts")).to_have_text("codeTrained in step 15 s")
        expect(page.locator(".transcript")).to_contain_text("as keep_detail asks")
        page.keyboard.press("Escape")
        page.get_by_role("spinbutton", name="Step").fill("2")
        expect(page.locator(".preview")).to_have_text(["Its turns were removed by keep_detail."] * 4)
        expect(column(page, 5)).to_have_text(["1", "0", "1", "0"])


def test_a_file_that_holds_part_of_a_group_says_so(page, tmp_path, monkeypatch):
    monkeypatch.setattr("rollwright.monitor.viewer.page.MAX_EPISODES", 3)
    export_html(open_runs([run_of(tmp_path / "run", 1)]), tmp_path / "run.html")
    page.goto(f"{(tmp_path / 'run.html').as_uri()}#episodes")
    expect(page.locator("#count")).to_have_text("3 episodes in this file")
    page.locator(".row").first.click()
    expect(page.locator(".chips")).to_contain_text("3 of its 4 episodes are in this file")
    expect(page.locator(".chips button")).to_have_count(3)


RELEASED_RUN = """
import sys
import rollwright as rw
from integration.viewed_run import deck, judge, recall

task = rw.Task("recall", recall, data=[deck(0)], eval_data=[deck(1)], group_reward=judge)
rw.train(model=sys.argv[1], tasks=[task], out="out", steps=1, groups_per_step=1, group_size=2)
"""


def test_a_run_of_format_1_is_shown(page, release, viewed_run, tmp_path, request):  # noqa: F811
    (tmp_path / "train.py").write_text(RELEASED_RUN)
    python(tmp_path, "train.py", viewed_run.model_path, PYTHONPATH=f"{release}:{request.path.parents[1]}")
    played = rw.open_run(tmp_path / "out").episodes()[0]
    with viewing(tmp_path / "out") as address:
        page.goto(f"{address}#episodes?episode={played.id}")
        assert_shows_each_message_once(page, played)
        expect(page.locator(".episode-facts")).to_contain_text("Trained in step 1")
        page.keyboard.press("t")
        expect(page.locator(".tokens").first).to_have_text(played.turns[0].text + "<end>")
        page.locator("summary", has_text="The whole prompt").nth(2).click()
        expect(page.locator("details[open] pre")).to_contain_text("Is card 3 red?<end><start>assistant")
        page.goto(f"{address}#episodes?text=7001")
        page.locator(".row").first.click()
        page.get_by_role("button", name="Across evaluations").click()
        expect(page.locator(".column h3")).to_have_text(["Step 0", "Step 1"])
