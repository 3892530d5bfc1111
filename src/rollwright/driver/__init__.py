"""Puts a run together, in the caller's own process.

training       `rollwright.train`
steering       Checks `keep_best` and `patience`, and loads `callbacks`
evaluation     `rollwright.evaluate`, and the trial of `rollwright check`
debugging      One episode in this process, for `check --debug` and `evaluate(debug=True)`
startup        Brings the workers up, in an order that finds mistakes before any long work
runtime        The loop's `Runtime`, made of real workers
reward_models  The commits of the tasks' reward models, and the pool that holds them
exporting      The model of any step, and forks
relearning     A learner alone gets the checkpoint of a step that has none
served_model   The model of `rollwright serve`
"""
