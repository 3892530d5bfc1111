"""Every causal language model that the installed transformers registers, as a tiny random model.

Each samples two turns, learns from them and samples again, beside plain transformers. It fails if one crashes or is
more than 1e-4 away. Windows and chunks are longer than the trial at start can see, as in real models. A model
that shares its prefix must do so in the same way in bf16 with a LoRA.

    python benchmarks/architectures.py [MODEL_TYPE ...]
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollwright.types.errors import SettingsError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exactness import compare, way_in_bf16
from flat_reference import plain_model
from tiny_architectures import save_tiny_architecture

REACH, PROMPT, MICRO_BATCH = 64, 70, 48
TOLERANCE = 1e-4
IN_ONE_PASS, ON_OWN_CACHE = "exact and shared, in one pass", "exact and shared, on its own cache"
REPLAYED = "exact and shared, in one pass, and decoded by replays"
NOT_BUILT, FAULTS = "cannot be built tiny", ("CRASHED", "WRONG")


def outcome(kind, folder):
    try:
        save_tiny_architecture(kind, folder, REACH)
        plain_model(folder)(input_ids=torch.arange(3, 11)[None], use_cache=False)
    except Exception as error:
        return NOT_BUILT, repr(error)
    try:
        result = compare(folder, PROMPT, MICRO_BATCH)
    except SettingsError as error:
        return "refused by name", str(error)
    except Exception:
        return "CRASHED", traceback.format_exc()[-600:]
    figures = (
        f"log-probabilities {result.logprob_error:.0e}, gradient {result.gradient_error:.0e}; of "
        f"{result.distinct_tokens} tokens, sampler {result.sampler_tokens}, learner {result.learner_tokens}"
    )
    model = result.policy_model
    if not (result.logprob_error <= TOLERANCE and result.gradient_error <= TOLERANCE):
        return "WRONG", f"{figures}; {model.own_cache_because}"
    if reason := model.unshared_because or "".join(note for note in result.sampler_notes if "its cache" in note):
        return "exact and unshared", f"{figures}; {reason}"
    try:
        other = way_in_bf16(folder)
    except SettingsError as error:
        other, figures = None, f"{figures}; refused in bf16: {error}"
    except Exception:
        return "CRASHED", traceback.format_exc()[-600:]
    if other and other != (bool(model.own_cache_because), model.stepwise, ""):
        return "WRONG", f"{figures}; in bf16 with a LoRA it takes another way: {other}"
    if max(result.sampler_tokens, result.learner_tokens) > 1.05 * result.distinct_tokens:
        return "WRONG", f"{figures}; it is said to share its prefix"
    figures = " ".join([figures, *result.sampler_notes])
    if model.own_cache_because:
        return ON_OWN_CACHE, f"{figures}; {model.own_cache_because}"
    return IN_ONE_PASS if result.sampler_notes else REPLAYED, figures


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            verdict, details = outcome(kind, folder)
        counts[verdict] += 1
        print(f"{kind}: {verdict}: {' '.join(details.split())[:700]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for verdict, count in counts.most_common():
        print(f"{count:4} {verdict}")
    built, shared = counts.total() - counts[NOT_BUILT], counts[REPLAYED] + counts[IN_ONE_PASS] + counts[ON_OWN_CACHE]
    print(f"{shared} of the {built} that were built share their prefix: {shared / max(built, 1):.1%}")
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
