import pytest

from remote_rewards.support import TOKEN


@pytest.fixture(autouse=True)
def token_in_environment(monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_REWARD_TOKEN", TOKEN)
