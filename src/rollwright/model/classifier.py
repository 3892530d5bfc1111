"""A reward model: transformers' sequence classifier, with its tokenizer and its chat template."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rollwright.model.chat_spec import chat_spec
from rollwright.model.files import explaining_code, first_line, local_model, read_config, read_tokenizer
from rollwright.model.quantization import quantization_of
from rollwright.model.startup import hide_progress_bars
from rollwright.types.errors import SettingsError
from rollwright.types.request import ChatSpec
from rollwright.utils.model_source import ModelSource

Encoded = dict[str, list[int]]
"""`input_ids` and, for a model that tells two texts apart, `token_type_ids`."""

_NO_LIMIT = 2**31
_PASS_TOKENS = {"cpu": 2048, "cuda": 16384}


class Classifier:
    """For one thread at a time. It is on the GPUs that this process was dealt, if any."""

    def __init__(self, source: ModelSource) -> None:
        hide_progress_bars(keep_downloads=True)
        self._model = _load(source)
        self._tokenizer = tokenizer = read_tokenizer(source)
        config, text_config = self._model.config, self._model.config.get_text_config()
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]
        self.problem_type: str | None = config.problem_type
        limits = (tokenizer.model_max_length, getattr(text_config, "max_position_embeddings", None), _NO_LIMIT)
        self.limit = int(min(limit for limit in limits if limit and limit > 0))
        """The most tokens that it reads."""
        self.chat: ChatSpec | None = chat_spec(tokenizer, set(), self.limit) if tokenizer.chat_template else None
        self.reads_pairs = tokenizer.sep_token is not None
        self.pass_tokens = _PASS_TOKENS[self._model.device.type]
        """The most tokens in a batch of several inputs, padding included."""
        # A decoder's score is that of its last token that is not this one, so the config's own must stay.
        pads = (getattr(text_config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id)
        self._pad: int | None = next((pad for pad in pads if pad is not None and pad >= 0), None)
        text_config.pad_token_id, text_config.use_cache = self._pad, False
        self._special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        if not self._ignores_padding():
            self.pass_tokens = 0

    def encode(self, text: str, pair: str | None = None) -> Encoded:
        """Plain text, in which nothing can be a special token."""
        encoded = self._tokenizer(text, pair, split_special_tokens=True, return_special_tokens_mask=True, verbose=False)
        # A Unigram vocabulary, such as DeBERTa's, also holds its special tokens as ordinary pieces.
        marked = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        kept = [index for index, (id_, is_added) in enumerate(marked) if is_added or id_ not in self._special]
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
        return {name: [encoded[name][index] for index in kept] for name in names}

    @torch.inference_mode()
    def logits(self, batch: Sequence[Encoded]) -> list[list[float]]:
        """For each input, one for each label. Padding is on the right, where it moves no token's position."""
        lengths = [len(each["input_ids"]) for each in batch]
        columns = {"attention_mask": [[1] * length for length in lengths], "input_ids": [e["input_ids"] for e in batch]}
        if any("token_type_ids" in each for each in batch):
            columns["token_type_ids"] = [each.get("token_type_ids", []) for each in batch]
        inputs = {}
        for name, rows in columns.items():
            pad = (self._pad or 0) if name == "input_ids" else 0
            padded = [row + [pad] * (max(lengths) - len(row)) for row in rows]
            inputs[name] = torch.tensor(padded, device=self._model.device)
        logits: list[list[float]] = self._model(**inputs).logits.reshape(len(batch), len(self.labels)).tolist()
        return logits

    def _ignores_padding(self) -> bool:
        """Also shows that the model runs at all. XLNet, for one, would score the padding."""
        short, long = self.encode("a short text"), self.encode("a text that is longer than the other one")
        alone = torch.tensor(self.logits([short])[0])
        if self._pad is None:
            return False
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        return torch.allclose(torch.tensor(self.logits([short, long])[0]), alone, rtol=tolerance, atol=tolerance)


def _load(source: ModelSource) -> Any:
    config = read_config(source)
    if quantization_of(config):
        raise SettingsError("It is quantised. Use the model that it was made from.")
    folder = local_model(source, weights=True)
    placement = {"dtype": "auto", "device_map": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    try:
        with explaining_code(source):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                str(folder),
                config=config,
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                **placement,
            )
    except SettingsError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingsError(f"transformers cannot load it as a sequence classifier: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise SettingsError(
            f"Its files have no `{missing[0]}`, so its scores would be random. Name a model that was trained as a "
            "sequence classifier. A model that writes its verdict is a `judge`."
        )
    return model.eval()
