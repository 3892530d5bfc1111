"""Adapters for outside environments. Each library is imported only when its adapter is called."""

from rollwright.envs.dialogue import seeds
from rollwright.envs.gym import gymnasium
from rollwright.envs.openenv_client import openenv
from rollwright.envs.phone import mobilegym
from rollwright.envs.program import command
from rollwright.envs.reasoning import reasoning_gym
from rollwright.envs.text_games import gem, textarena
from rollwright.envs.visual_gym import gym_v
from rollwright.envs.web import browser

__all__ = [
    "browser",
    "command",
    "gem",
    "gym_v",
    "gymnasium",
    "mobilegym",
    "openenv",
    "reasoning_gym",
    "seeds",
    "textarena",
]
