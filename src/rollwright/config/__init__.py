"""Validated settings, and the user's code that they name.

- `settings`, `task`, `pools`: the settings of a run, of a task and of a pool of workers.
- `optimizer`: the tables `optimizer` and `lora`.
- `findings`: the kinds of finding that `silence` can name.
- `validation`: their common base, and error messages for what pydantic finds.
- `unknown_keys`: what is said of a key that is no setting. `foreign_settings`: the answers to those of TRL and verl.
- `loading`: config files and command-line overrides.
- `importing`: "file.py:name", and the source and bytecode of the user's modules.
- `algorithm`: the components of the algorithm, and the combinations that are refused.
- `foreign_rewards`, `foreign_arguments`: reward functions that were written for TRL, ms-swift, verl or OpenRLHF.
"""
