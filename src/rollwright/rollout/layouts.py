"""The ways in which published models set their reasoning apart. `reply_format` finds the one that a template uses."""

import re

from rollwright.rollout.parsing import THINK, THINK_FRAME, ReplyFrame, ReplyLayout, Section, literal

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]|◁/?\w{1,20}▷")


def leading(name: str, frame: ReplyFrame) -> ReplyLayout:
    """Reasoning between two tags, before the answer. A prompt can ask any model for `<think>`, so that counts too."""
    pairs = dict.fromkeys([frame.tags, THINK])
    sections = tuple(Section("reasoning", literal(opener), literal(closer)) for opener, closer in pairs)
    return ReplyLayout(name, sections, frame, tuple(TAG.findall("".join(frame.tags))))


def _harmony() -> ReplyLayout:
    """gpt-oss. Only `final` and `commentary` are meant for the user, so any other channel counts as reasoning."""

    def header(channel: str) -> re.Pattern[str]:
        """The model may write a stray channel before the real one, so a match never spans two."""
        more = r"[^<]{0,80}+"  # bounded, so that a search takes linear time
        return re.compile(rf"<\|channel\|>{channel}{more}(?:<\|constrain\|>{more}){{0,2}}<\|message\|>")

    closer = re.compile(r"<\|end\|>|(?=<\|(?:start|channel)\|>)")
    return ReplyLayout(
        "harmony",
        (
            Section("text", header("final"), closer),
            Section("preamble", header("commentary"), closer),
            Section("reasoning", header(""), closer),
        ),
        ReplyFrame("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    )


def _recipients() -> ReplyLayout:
    """Muse. Each message names who it is for, and reasoning is for `self`."""
    closer = literal("<|eom|>")
    return ReplyLayout(
        "recipients",
        (Section("reasoning", literal("to=self<|message|>"), closer), Section("text", literal("<|message|>"), closer)),
        ReplyFrame(" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
        ("<|start|>", "<|message|>", "<|eom|>"),
    )


def framed(name: str, frame: ReplyFrame) -> ReplyLayout:
    """Reasoning and answer each after a header of its own, for a format that is known only from its chat template."""
    closers = [first_tag(frame.after_reasoning), first_tag(frame.after_answer)]
    closer = re.compile("|".join(re.escape(tag) for tag in closers if tag))
    sections = (
        Section("reasoning", literal(frame.before_reasoning.strip()), closer),
        Section("text", re.compile(re.escape(frame.before_answer.strip()) + r"\s*"), closer),
    )
    return ReplyLayout(name, sections, frame, tuple(dict.fromkeys(TAG.findall("".join(frame)))))


def first_tag(text: str) -> str:
    """The tag that `text` begins with, or else all of it."""
    found = TAG.match(text.strip())
    return found[0] if found else text.strip()


LEADING = (
    leading("think", THINK_FRAME),
    leading("mistral", ReplyFrame("[THINK]", "[/THINK]")),
    leading("gemma", ReplyFrame("<|channel>thought\n", "\n<channel|>")),
    leading("cohere", ReplyFrame("<|START_THINKING|>", "<|END_THINKING|>")),
    leading("kimi-vl", ReplyFrame("◁think▷", "◁/think▷")),
)
HARMONY = _harmony()
CHANNELS = (HARMONY, _recipients())
