"""Adapters for outside environments. Each library is imported only when its adapter is called.

- `dialogue`: the conversation, the loop and the checks of arguments that the adapters share.
- `global_state`: lets episodes share a process with libraries that seed, draw or search in global variables.
- `text_envs`: reasoning-gym, GEM and TextArena. `gym`: Gymnasium and Gym-V. `openenv_client`: OpenEnv servers.
- `web` and `phone`: web pages and MobileGym. `screen` has their actions and tabs, and `chromium` their browser.
- `program`: a command-line program as an agent.
"""

from rollwright.envs.dialogue import seeds
from rollwright.envs.gym import gym_v, gymnasium
from rollwright.envs.openenv_client import openenv
from rollwright.envs.phone import mobilegym
from rollwright.envs.program import command
from rollwright.envs.text_envs import gem, reasoning_gym, textarena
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
