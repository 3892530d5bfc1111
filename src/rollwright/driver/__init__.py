"""Puts a run together, in the caller's own process.

training      `rollwright.train`
evaluation    `rollwright.evaluate`, and the trial of `rollwright check`
startup       Brings the workers up, in an order that finds mistakes before any long work
runtime       The loop's `Runtime`, made of real workers
served_model  The model of `rollwright serve`
"""
