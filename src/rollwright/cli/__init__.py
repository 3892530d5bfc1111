"""The `rollwright` command.

- `main`: every subcommand, and how errors become exit codes.
- `check`: the transcripts and warnings that `rollwright check` prints.
"""
