import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from sampler.support import save_served_model

    return save_served_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(autouse=True)
def sglang_keys(monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "sampling-key")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin-key")
