"""The exact tokens of an episode's replies and prompts, as text."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollwright.store.folder import RunFolder
from rollwright.types.turn import Turn, turn_from_entry


def find_tokenizer(folder: RunFolder, model: object) -> Tokenizer | None:
    """The run's own copy, or else the model's if it is on this machine. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    paths = [folder.tokenizer_path, folder.model_path / "tokenizer.json"]
    if isinstance(model, str):
        paths.append(Path(model, "tokenizer.json"))
        with suppress(ValueError, OSError):  # It is not a name on the Hub.
            if isinstance(cached := try_to_load_from_cache(model, "tokenizer.json"), str):
                paths.append(Path(cached))
    for path in paths:
        with suppress(Exception):  # The library raises nothing narrower.
            return Tokenizer.from_file(str(path))
    return None


def reply_tokens(turn: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A reply that was given, as in a warm start, has no log-probabilities and no versions."""
    return {
        "prefix": turn.get("prefix", ""),
        "ids": turn["token_ids"],
        "texts": _token_texts(tokenizer, turn["token_ids"]),
        # They were computed in 32 bits, so further digits would only fill an export.
        "logprobs": [float(f"{logprob:.7g}") for logprob in turn["logprobs"]],
        "versions": turn["versions"],
    }


def prompt_text(turns: list[dict[str, Any]], tokenizer: Tokenizer) -> str:
    """All that the model read in the last of `turns`, with the template's marks."""
    read: list[Turn] = []
    for turn in turns:
        read.append(turn_from_entry(turn, read))
    return str(tokenizer.decode(read[-1].prompt_ids, skip_special_tokens=False))


def _token_texts(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """A character that takes several tokens goes with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, token) or "" for token in ids]
    except Exception:  # Some decoders rewrite earlier text, which a stream cannot do.
        return [tokenizer.decode([token], skip_special_tokens=False) for token in ids]
    if pieces and not pieces[-1]:
        pieces[-1] = "\N{REPLACEMENT CHARACTER}"
    return pieces
