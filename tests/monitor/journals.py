"""Small runs, written by the real journal writer, and a viewer to see them with."""

import io
import json
import threading
from contextlib import closing, contextmanager
from hashlib import sha256

from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollwright.monitor.viewer.run import open_runs
from rollwright.monitor.viewer.server import listen
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Episode, Span
from rollwright.types.turn import Turn

MARKUP = "</script><!--<script><b id='injected'>bold</b> $$x$$"
BEGAN = 1_700_000_000.0
TASKS = [{"name": "maths"}, {"name": "code"}]
CUT_OFF = {"replies/maths": 64, "cut_off_replies/maths": 60}


def byte_tokenizer():
    """One token for each byte, so that a character can take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


TOKENIZER = byte_tokenizer()


def turn(text, messages, version=0, **fields):
    ids = TOKENIZER.encode(text.encode(errors="replace").decode()).ids
    logprobs = [-0.5 * (place % 4) for place in range(len(ids))]
    versions = [version + (place > 2) for place in range(len(ids))]
    return Turn(
        messages=messages, text=text, prompt_ids=[1], token_ids=ids, logprobs=logprobs, versions=versions, **fields
    )


def episode(group, index, answer="done", task="maths", start=BEGAN, **fields):
    first = [{"role": "user", "content": f"question of {group}"}]
    second = [*first, {"role": "assistant", "content": "look"}, {"role": "tool", "content": "a tool's result"}]
    phases = ("waiting", "sampling", "environment", "sampling", "reward")
    timeline = [Span(phase, start + place, start + place + 1) for place, phase in enumerate(phases)]
    fields = {"reward": float(index % 2), "example": {"of": group}, "timeline": timeline} | fields
    turns = [turn("look", first), turn(answer, second, parent=0)]
    return Episode(id=f"{group}.{index}", group=group, task=task, turns=turns, **fields)


def picture(colour, size=(64, 48), kind="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind)
    return file.getvalue()


def seeing(group, index, *files, **fields):
    """An episode whose tool gave these images."""
    made = episode(group, index, images={sha256(file).hexdigest(): file for file in files}, **fields)
    parts = [{"type": "image", "digest": digest, "width": 64, "height": 48} for digest in made.images]
    made.turns[1].messages[-1]["content"] = [{"type": "text", "text": "the screen"}, *parts]
    return made


def new_run(path, tokenizer=True, **settings):
    path.mkdir(parents=True)
    manifest = {"kind": "rollwright-run", "format": 1, "settings": {"group_size": 4, **settings}}
    (path / "run.json").write_text(json.dumps(manifest | {"environment": {"hardware": {"cpu": "an abacus"}}}))
    if tokenizer:
        RunFolder(path).keep_tokenizer(TOKENIZER.to_str())
    return path


def writing(path):
    return closing(JournalWriter(path / "journal"))


def add_step(journal, step, episodes=None, **metrics):
    """One group of four by default, which begins 10 s after that of the step before."""
    task, start = ("maths", "code")[step % 2], BEGAN + 10 * step
    episodes = episodes or [episode(f"g{step}", index, f"answer {step}-{index}", task, start) for index in range(4)]
    for each in episodes:
        journal.add_episode(each, "train")
    journal.add_group(episodes[0].group, episodes, [], "train", dropped=False)
    usual = {"step": step, "reward": step / 10, f"reward/{episodes[0].task}": step / 10, "episodes": len(episodes)}
    advantages = {each.id: [each.reward - 0.5] * 2 for each in episodes if each.reward is not None}
    journal.add_step(usual | {"seconds": 10.0} | metrics, advantages, [(start + 5, start + 8)])
    journal.add_serving(step)


def run_of(path, steps, **settings):
    with writing(new_run(path, **settings)) as journal:
        for step in range(1, steps + 1):
            add_step(journal, step)
    return path


@contextmanager
def viewing(*paths, port=0):
    with listen(open_runs(paths), port) as server:
        thread = threading.Thread(target=server.serve_forever, daemon=True)
        thread.start()
        try:
            yield server.address
        finally:
            server.shutdown()
            thread.join(60)
