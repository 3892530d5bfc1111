"""The browser environment in real Chromium, on MiniWoB++ and on pages of our own."""

import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import rollwright as rw
from envs.watching import outline, parts
from integration.browsing import browsers, chromium, click, play, serving  # noqa: F401
from rollwright import envs
from rollwright.envs import chromium as chromium_module
from rollwright.rollout.attempt import cause_of
from rollwright.tools import ToolUnavailable
from tiny_vision_models import save_tiny_vision_model

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "browser" / "miniwob_tasks.py"))
FORM = """<body style="margin: 0; height: 2000px; background: linear-gradient(#f00 200px, #00f 0)">
<form onsubmit="window.sent = field.value; return false"><input id="field"></form>
<p hidden>secret</p><p style="opacity: 0">secret</p><p style="position: absolute; top: 250px">Below</p>"""


def agent_for(page, state="null", **options):
    defaults = {"judge": lambda state, answer, example: 1.0, "size": (300, 200), "pause": 0}
    return envs.browser(page, state=state, **defaults | options)


def miniwob(task, **options):
    return EXAMPLE["miniwob"](task, pause=0, **options)


@pytest.fixture
def form(tmp_path):
    (tmp_path / "my form é.html").write_text(FORM)
    return tmp_path / "my form é.html"


def test_the_model_types_scrolls_and_answers_and_the_judge_reads_the_state(form):
    text = "\"'`); window.sent = 1; // ${x} <b>é"
    agent = agent_for(
        form,
        "({sent: window.sent, scrollY, given, when: new Date(0)})",
        goal=lambda example: example["question"],
        setup="({seed, example}) => { window.given = [seed, example.question] }",
        judge=lambda state, answer, example: {"right": float(answer == example["target"])},
    )
    moves = [click("field"), f"type {text}", "press enter", "jump", "scroll down", "scroll down", "answer blue"]
    player = play(agent, moves, question="What colour?", target="blue")
    assert player.score == {"right": 1.0}
    state = {"sent": text, "scrollY": 200, "given": [3, "What colour?"], "when": "1970-01-01T00:00:00.000Z"}
    assert player.notes == {"done": True, "answer": "blue", "state": state}
    corners = [part["image"].getpixel((299, 0)) for part in parts(player.prompts[-1]) if part["type"] == "image"]
    assert corners == [(255, 0, 0)] * 6 + [(0, 0, 255)]
    assert re.search(r"click X Y.*What colour\?\nIMAGE", player.seen[0], re.DOTALL)
    assert ["not a valid action" in seen for seen in player.seen] == [False] * 4 + [True] + [False] * 2
    assert ("Below" in player.seen[0], "Below" in player.seen[-1]) == (False, True)
    assert not re.search("secret|blue", "".join(player.seen))


def test_captions_rules_and_old_screenshots_can_be_left_out(form):
    agent = agent_for(form, goal="Look.", captions=False, rules=False, keep_images=1, max_turns=2)
    player = play(agent, ["click 1000 1000", "click 0 0"])
    assert outline(player.prompts[-1]) == ["Look.\n(image no longer shown)", "click 1000 1000", "IMAGE"]
    assert (player.score, player.notes) == (1, {"done": False, "answer": None, "state": None})


def test_a_judge_with_no_verdict_fails_the_episode(form):
    with pytest.raises(TypeError, match="could not be scored"):
        play(agent_for(form, judge=lambda *_: None), ["answer"])


def quoted(seen):
    return re.search(r'"(.+?)"', seen)[1]


def solve_enter_text(spoil=""):
    return [click("field"), lambda seen: f"type {quoted(seen)}{spoil}", click('button "Submit"')]


@pytest.mark.parametrize(
    ("task", "moves", "reward"),
    [
        ("click-button", [lambda seen: click(f'button "{quoted(seen)}"')(seen)], 1),
        ("click-test-2", [click('button "ONE"')], 1),
        ("enter-text", solve_enter_text(), 1),
        ("enter-text", solve_enter_text("x"), -1),
        ("click-button", ["answer I did it"], -1),
    ],
)
def test_miniwob_rewards_only_the_right_moves(task, moves, reward):
    assert play(miniwob(task, rules=False, history=0), moves).score == reward


def test_a_miniwob_seed_fixes_the_instance_and_its_timer_is_lifted():
    screens = [play(miniwob("click-button"), ["answer"], seed=seed).prompts[0] for seed in (1, 1, 2)]
    assert screens[0] == screens[1] != screens[2]
    spy = "window.delays = []; const set = setTimeout; window.setTimeout = (f, ms) => (delays.push(ms), set(f, ms));"
    agent = agent_for(
        EXAMPLE["PAGES"] / "miniwob" / "click-button.html",
        "[delays, WOB_DONE_GLOBAL]",
        allow=[EXAMPLE["PAGES"]],
        setup=f"{spy} {EXAMPLE['START']}",
    )
    delays, done = play(agent, ["answer"]).notes["state"]
    assert min(delays) > 24 * 3600 * 1000
    assert not done


def test_sixteen_pages_are_open_at_once_in_one_browser_and_share_nothing():
    census = []

    def count():
        contexts = chromium_module._running.browser.contexts
        renderers = [p for p in browsers()[0].children(recursive=True) if "--type=renderer" in " ".join(p.cmdline())]
        census.append((len(browsers()), [len(context.pages) for context in contexts], len(renderers) >= 16))

    everyone = threading.Barrier(16, count, timeout=120)
    with serving({"/": "<p>Hello"}) as server, ThreadPoolExecutor(16) as pool:
        agent = agent_for(
            server.url,
            "[document.cookie, Object.keys(localStorage)]",
            setup="({seed}) => { document.cookie = `c${seed}=1`; localStorage[`s${seed}`] = 1 }",
        )
        moves = [lambda _: f"answer {everyone.wait()}"]
        players = list(pool.map(lambda seed: play(agent, moves, seed=seed), range(16)))
    assert census == [(1, [1] * 16, True)]
    assert [player.notes["state"] for player in players] == [[f"c{seed}=1", [f"s{seed}"]] for seed in range(16)]
    assert not chromium_module._running.browser.contexts


def test_dialogs_pop_ups_and_downloads_hold_nothing_up():
    page = """<button onclick="window.agreed = confirm('Sure?')">Ask</button> <a href="/next" target="_blank">Pop</a>
    <a href="/file">Get</a> <input type="file"> <a href="/next">Leave</a>
    <script>onbeforeunload = event => { sessionStorage.agreed = agreed; event.preventDefault() }</script>"""
    pages = {"/": page, "/next": "<p>Next", "/file": (200, {"Content-Disposition": "attachment"})}
    with serving(pages) as server:
        moves = [*map(click, ["button", 'link "Pop"', 'link "Get"', "file", 'link "Leave"']), "answer"]
        player = play(agent_for(server.url, "[location.pathname, sessionStorage.agreed]", pause=0.1), moves)
    assert player.notes["state"] == ["/next", "true"]
    for notice in ('accepted: "Sure?"', "pop-up was closed", "download was refused", "No file", 'text "Next"'):
        assert notice in "".join(player.seen)


def test_pages_reach_only_the_origins_that_are_allowed():
    with serving({"/link": "<p>Other"}) as other:
        page = f"""<img src="{other.url}/image"><iframe src="{other.url}/frame" height="10"></iframe>
        <a href="{other.url}/link">Link</a> <a href="/away">Redirect</a>"""
        setup = f"""() => Promise.all([
            fetch("{other.url}/fetch", {{mode: "no-cors"}}).catch(() => {{}}),
            new Promise(resolve => new WebSocket("{other.url.replace("http", "ws")}/socket").onclose = resolve)])"""
        with serving({"/": page, "/away": (302, {"Location": f"{other.url}/link"})}) as own:
            moves = [click('link "Link"'), click('link "Redirect"'), "answer"]
            player = play(agent_for(own.url, "location.href", setup=setup), moves)
            assert (player.notes["state"], player.notes["blocked"]) == (f"{own.url}/", [other.url])
            assert all("was blocked" in seen for seen in player.seen[1:])
            with pytest.raises(ToolUnavailable, match=f"Add {other.url} to `allow`"):
                play(agent_for(f"{own.url}/away"), [])
            assert other.connections == 0

            player = play(agent_for(own.url, "location.href", setup=setup, allow=[other.url]), moves[1:])
            assert player.notes["state"] == f"{other.url}/link"
            assert {"/image", "/frame", "/fetch", "/socket", "/link"} <= set(other.paths)


def test_a_file_reaches_only_its_own_folder(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "page.html").write_text('<script src="near.js"></script><script src="../far.js"></script>')
    (tmp_path / "site" / "near.js").write_text("loaded = ['near']")
    (tmp_path / "far.js").write_text("loaded.push('far')")
    for allow, loaded in (([], ["near"]), ([tmp_path], ["near", "far"])):
        assert play(agent_for(tmp_path / "site/page.html", "loaded", allow=allow), ["answer"]).notes["state"] == loaded


@pytest.mark.parametrize(("status", "cause"), [(None, "ERR_EMPTY_RESPONSE"), (503, "HTTP 503")])
def test_a_request_that_breaks_the_server_fails_the_episode_as_the_models_doing(status, cause):
    pages = {"/": "<button onclick=\"fetch('/save')\">Save</button>", "/save": (status, {})}
    with serving(pages) as server, pytest.raises(RuntimeError, match=cause) as error:
        play(agent_for(server.url), [click("button"), "answer"])
    assert cause_of(error.value) == "error"


def test_a_server_that_is_gone_is_unavailable():
    def stop_and_click(seen):
        server.shutdown()
        server.server_close()
        return click("button")(seen)

    with serving({"/": "<button onclick=\"fetch('/save')\">Save</button>"}) as server:
        for moves, cause in (([stop_and_click, "answer"], "CONNECTION_REFUSED"), ([], "did not load")):
            with pytest.raises(ToolUnavailable, match=cause):
                play(agent_for(server.url), moves)


def test_a_browser_that_cannot_start_is_unavailable(form, tmp_path, monkeypatch):
    agent = agent_for(form)
    chromium_module.stop()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    with pytest.raises(ToolUnavailable, match="could not be started"):
        play(agent, [])


def test_a_page_that_hangs_meets_a_deadline_and_spares_the_browser(form, monkeypatch):
    agent = agent_for(form, setup="() => { onclick = () => { for (;;); } }")

    def impatient_click(_):
        monkeypatch.setattr(chromium_module, "PATIENCE_SECONDS", 0.5)
        return "click 5 5"

    with pytest.raises(TimeoutError, match="did not finish a `click`"):
        play(agent, [impatient_click])
    monkeypatch.undo()
    before = browsers()
    assert play(agent, ["answer"]).score == 1
    assert browsers() == before


@pytest.mark.parametrize("victim", ["browser", "driver"])
def test_a_death_fails_the_episode_and_the_next_gets_a_new_browser(form, victim):
    old = []

    def kill(_):
        old.extend(browsers())
        (old[0] if victim == "browser" else old[0].parent()).kill()
        return "click 5 5"

    with pytest.raises(ToolUnavailable, match="has died"):
        play(agent_for(form), [kill, "answer"])
    assert play(agent_for(form), ["answer"]).score == 1
    assert len(browsers()) == 1
    assert browsers() != old


def test_a_missing_chromium_is_named(form, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path))
    with pytest.raises(rw.SettingsError, match="playwright install chromium"):
        agent_for(form)


def test_miniwob_episodes_train_a_vision_model_and_the_browser_ends_with_the_run(tmp_path):
    screen = play(miniwob("click-button-sequence"), ["answer"]).seen[0]
    one, two = (click(f'button "{name}"')(screen) for name in ("ONE", "TWO"))
    chromium_module.stop()
    agent = miniwob("click-button-sequence", actions=[one, two], captions=False, rules=False)

    def counting_agent(policy, example):
        reward = agent(policy, example)
        family = psutil.Process().children(recursive=True)
        policy.notes["processes"] = [process.pid for process in family]
        policy.notes["profiles"] = re.findall(r"--user-data-dir=(\S+)", " ".join(browsers()[0].cmdline()))
        return reward

    save_tiny_vision_model("qwen2_5_vl", tmp_path / "model")
    task = rw.Task("buttons", counting_agent, data=[{"seed": 3}])
    run = rw.train(
        model=tmp_path / "model",
        tasks=[task],
        out=tmp_path / "run",
        steps=1,
        groups_per_step=1,
        group_size=8,
        max_lag=0,
    )
    episodes = run.episodes()
    assert [episode.reason for episode in episodes] == [None] * 8
    for episode in episodes:
        assert [(turn.parent, len(turn.images)) for turn in episode.turns] == [(None, 1), (0, 2)]
        assert [part["type"] for part in parts(episode.turns[1].messages)].count("text") == 2
        assert episode.reward == (1 if [turn.text for turn in episode.turns] == [one, two] else -1)
    assert {episode.reward for episode in episodes} == {1, -1}
    (step,) = run.metrics()
    assert step["logprob_gap"] < 1e-4 < step["grad_norm"]
    (profile,) = {profile for episode in episodes for profile in episode.info["profiles"]}
    assert not Path(profile).exists()
    processes = {pid for episode in episodes for pid in episode.info["processes"]}
    assert len(processes) > 3
    assert not list(filter(psutil.pid_exists, processes))
