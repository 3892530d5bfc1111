"""The `rollwright` command.

- `main`: the list of subcommands, how errors become exit codes, and `train`, `data` and `plan`.
- `options`: the arguments that several subcommands take.
- `evaluate`, `serve`, `check_command`: one subcommand each.
- `runs`: the subcommands on a run's folder.
- `check`: the transcripts and warnings that `rollwright check` prints.
"""
