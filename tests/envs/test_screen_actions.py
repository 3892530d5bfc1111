"""What the environments with a screen do before any browser starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollwright as rw
from rollwright import envs
from rollwright.envs.screen import Action, Allowlist, as_url, read_action
from rollwright.envs.web import VERBS


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("click 10 1000", Action("click", (10, 1000))),
        ("Not click 1 2, but:\n```\nAction: CLICK(0, 20.5)\n```\n", Action("click", (0, 20.5))),
        ("type \"'); alert(1) // Zoë", Action("type", text="\"'); alert(1) // Zoë")),
        ("type :-) twice", Action("type", text=":-) twice")),
        ("scroll Down", Action("scroll", text="down")),
        ("press Enter", Action("press", text="enter")),
        ("Answer: 42", Action("answer", text="42")),
        ("answer", Action("answer")),
    ],
)
def test_a_reply_ends_with_its_action(reply, action):
    assert read_action(reply, VERBS) == action


@pytest.mark.parametrize(
    "reply",
    [
        *["", "click", "click 1", "click 1 2 3", "click -1 2", "click 1001 2", "click nan 2", "click #submit"],
        *["type", "type " + "x" * 1001, "typed it", "answer's unknown", "scroll left", "press Control+o"],
        *["goto http://127.0.0.1/", "click 1 2\nThat should do it."],
    ],
    ids=lambda reply: reply[:20],
)
def test_anything_else_is_no_action(reply):
    assert read_action(reply, VERBS) is None


@given(st.sampled_from(["click", "press", "scroll"]), st.text("0123456789 .,()-eupdown²\n") | st.text())
def test_only_points_on_the_screen_and_known_words_get_through(name, rest):
    action = read_action(f"{name} {rest}", VERBS)
    if action and action.name == "click":
        assert len(action.numbers) == 2
        assert all(0 <= number <= 1000 for number in action.numbers)
    elif action and action.name in ("press", "scroll"):
        assert action.text in VERBS[action.name].words


def test_reach_is_by_whole_origins_and_folders(tmp_path):
    (tmp_path / "my site").mkdir()
    folder = as_url(tmp_path / "my site", "allow")
    outside = Allowlist(["http://127.0.0.1:800/a?b", "HTTPS://Shop.test:443", folder]).outside()
    within = ["http://127.0.0.1:800/", "https://shop.test/cart", f"{folder}deep/x.js"]
    beyond = ["http://127.0.0.1:8000/", "http://shop.test/", "https://shop.test.other.test/", f"{folder[:-1]}2/x.js"]
    assert [url for url in within + beyond if outside.match(url)] == beyond


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"page": "missing.html"}, "`page` takes a URL"),
        ({"page": "javascript:1"}, "`page` takes a URL"),
        ({"allow": "http://127.0.0.1:1"}, "must be a list"),
        ({"allow": ["http://*.test"]}, "no wildcard"),
        ({"allow": ["http://127.0.0.1:port"]}, "`allow` takes a URL"),
        ({"state": None}, "`state` must be JavaScript"),
        ({"done": len}, "`done` must be JavaScript"),
        ({"judge": "state.ok"}, "`judge` must be a function"),
        ({"goal": 3}, "`goal` must be"),
        ({"size": 800}, "`size` must be"),
        ({"size": (800, 0)}, "`size` must be"),
        ({"pause": float("nan")}, "`pause` must be"),
        ({"actions": ["click 1 2", "left"]}, "'left' in `actions` is not an action"),
    ],
)
def test_a_mistake_is_named_at_once(options, complaint):
    with pytest.raises(rw.SettingsError, match=complaint):
        envs.browser(**{"page": __file__, "state": "1", "judge": max, **options})
