"""The errors that users see, and one that becomes such an error."""


class SettingsError(ValueError):
    """The settings, or something that they name, cannot be used. The message gives the cause and the fix."""


class RunError(RuntimeError):
    """A run had to stop. What it had finished is in its folder."""


class ToolUnavailable(Exception):
    """A tool or a service cannot work, whatever the model asks of it. The episode fails, and is not held against it."""


class ContextFull(Exception):
    """No token of a reply fits in the context."""


class BadRow(Exception):
    """A row of data cannot be used. The loader puts the row's location before the message, in a `SettingsError`."""
