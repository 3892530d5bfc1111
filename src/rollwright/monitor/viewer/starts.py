"""What a run was given at each of its starts: the settings, and digests of its model, data and code."""

import re
from collections.abc import Mapping
from typing import Any

from rollwright.store.digests import code_digest
from rollwright.utils.redaction import public_identity, public_settings

_CONTENTS = re.compile(r"model|(model|base)_commit|tasks\..*\.(data|eval_data)", re.DOTALL)
"""The keys of an identity that say what a setting's name or path does not."""
_SAMPLED_DIGEST = re.compile(r".* (digest|weights) [0-9a-f]{12}")
_DIGEST_LETTERS = 8


def describe_starts(manifest: Mapping[str, Any], entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`entries` are `Curves.starts`. Format 1 has only its run.json, which describes the latest start."""
    latest = {"identity": manifest.get("identity", {}), "settings": manifest.get("settings", {}), "step": 0}
    return [
        {
            "step": entry["step"],
            "at": entry.get("at"),
            "settings": public_settings(entry["settings"]),  # A folder of format 1 may hold secrets.
            "contents": _contents(entry["identity"]) | _code(entry.get("code", {})),
        }
        for entry in [entry for entry in entries if "settings" in entry] or [latest]
    ]


def _contents(identity: Mapping[str, Any]) -> dict[str, str]:
    """Format 1 took digests of samples. They get names of their own, since they equal no digest of the whole."""
    chosen = public_identity({key: value for key, value in identity.items() if _CONTENTS.fullmatch(key)})
    return {
        f"{key} ({'sampled' if _SAMPLED_DIGEST.fullmatch(str(text)) else 'contents'})": text
        for key, text in chosen.items()
    }


def _code(digests: Mapping[str, str]) -> dict[str, str]:
    unset = {code_digest(None), code_digest([]), code_digest({})}
    return {f"{key} (code)": "none" if digest in unset else digest[:_DIGEST_LETTERS] for key, digest in digests.items()}
