"""Libraries that only some users need."""

import importlib
from typing import Any

from rollwright._records.errors import SettingsError


def require(module: str, extra: str) -> Any:
    """Imports a module that comes with one of our extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise SettingsError(
            f"{module} is not installed. In the Rollwright folder, run: pip install '.[{extra}]'"
        ) from None
