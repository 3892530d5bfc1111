"""Runs with chosen episodes and no random faults, under the same checks as the random ones."""

from random import Random

from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from simulation.harness import Simulation
from simulation.scenario import Scenario
from simulation.virtual import Machines, Script

_MACHINES = Machines(update_seconds=0.5)


def task(name="a", size=10, **fields):
    return TaskData(name=name, train=[{"id": f"{name}{index}"} for index in range(size)], **fields)


def calm(data, seconds=lambda job: 1.0, reward=lambda job: 1.0, machines=_MACHINES, **settings):
    tasks = [Task(each.name, data=[], reward=len) for each in data]
    settings = Settings.model_construct(**{"group_size": 2, "tasks": tasks, "lr": 1e-3} | settings)
    scenario = Scenario(settings, data, machines)
    return Simulation(scenario, Random(0), lambda job: Script([(2, seconds(job))], reward(job)))


def trained_ids(life):
    groups = life.after.groups
    return [[groups[group][0]["example"]["id"] for group in batch["groups"]] for batch in life.after.batches]


def metrics(life, *keys):
    return [tuple(step["metrics"][key] for key in keys) for step in life.after.steps]


def logged(life, kind):
    return [happening for happening in life.log if happening.kind == kind]
