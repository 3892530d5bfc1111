import pytest

from remote.support import TOKEN


@pytest.fixture(autouse=True)
def token_in_environment(monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_REWARD_TOKEN", TOKEN)
