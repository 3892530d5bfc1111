"""An OpenEnv server that takes two sessions at a time. It listens on the socket whose descriptor it is given."""

import socket
import sys

import uvicorn

sys.modules["gradio"] = None  # OpenEnv's optional web interface is most of its start-up time.
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app  # noqa: E402


class Say(Action):
    word: str


class Seen(Observation):
    text: str
    answer: str


class Counting(Environment):
    """Count on from the seed. A wrong number ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, stride=1):
        self.number, self.stride = seed, stride
        return self.observe(f"Count on from {seed}.")

    def step(self, action):
        if action.word == "crash":
            raise OSError("the simulator died")
        self.number += self.stride
        if action.word != str(self.number):
            return self.observe("Wrong.", done=True)
        return self.observe("Next?", reward=0.5)

    def observe(self, text, **result):
        return Seen(text=text, answer="swordfish", metadata={"oracle": "swordfish"}, **result)

    @property
    def state(self):
        return State()


app = create_fastapi_app(Counting, Say, Seen, max_concurrent_envs=2)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
