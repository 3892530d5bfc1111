"""Expands the names and glob patterns of a task's data into its files, in an order that is the same everywhere."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from rollwright.config.task import FileName, hub_name
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief


def expand(given: FileName | Sequence[FileName]) -> list[str]:
    """Absolute paths and Hugging Face names, in the order given. A pattern's matches are sorted."""
    found: dict[str, str] = {}
    items = [given] if isinstance(given, str | os.PathLike) else given
    for item in items:
        for name in [str(item)] if hub_name(item) else _paths(os.fspath(item), in_list=items is given):
            real = os.path.realpath(name)
            if real in found:
                again = "is named twice" if found[real] == name else f"is the same file as {found[real]}"
                raise SettingsError(
                    f"{name} {again}, the second time by {brief(os.fspath(item))}. Name each file once. To train on "
                    "one more often, give it a task of its own with a higher `weight`."
                )
            found[real] = name
    return list(found.values())


def _paths(name: str, in_list: bool) -> list[str]:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.lexists(path):
        return [str(path)]
    # Only what follows the last folder that exists can be a pattern: that folder's own name may have brackets.
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    rest = os.path.relpath(path, folder)
    is_pattern = bool(name) and glob.escape(rest) != rest
    if is_pattern and (matches := glob.glob(rest, root_dir=folder, recursive=True)):
        return sorted({str(folder / match) for match in matches})
    if not (is_pattern or in_list):
        return [str(path)]  # The reader says what else it might have been meant as.
    cause = f"The pattern {path} matches no file" if is_pattern else f"{path} does not exist"
    if in_list and not (name and path.suffix[1:].isalnum()):  # It is more likely to be a prompt.
        raise SettingsError(
            f"The data lists {brief(name)}, which is not a dict, and names no file. Correct the path, or make each "
            'example a dict, such as {"prompt": "..."}.'
        )
    raise SettingsError(f"{cause}. Correct the path.")
