"""A sampler of a pool lays images out as the learner does."""
# ruff: noqa: F811 (fixtures are imported)

from types import SimpleNamespace

import pytest

from model.flat_vision import oracle  # noqa: F401
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.model.chat_spec import read_chat_spec
from rollwright.sampler import service
from rollwright.sampler.messages import LoadSampler


class Said(Exception):
    """Carries the worker's first message, and ends it before it loads any weights."""


def end_with(message):
    raise Said(message)


@pytest.mark.parametrize("oracle", ["idefics3"], indirect=True)
def test_the_chat_format_that_it_reports_has_the_image_args(oracle, monkeypatch):
    args = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 8}}
    setup = LoadSampler(
        Settings.model_construct(model=oracle.folder, image_args=args), Pool(kind="sampler"), None, None, None
    )
    monkeypatch.setattr(service, "listen_to_driver", lambda _, deliver: deliver(setup))
    with pytest.raises(Said) as said:
        service.serve(SimpleNamespace(send=end_with))
    (spec,) = said.value.args
    assert spec.vision == read_chat_spec(oracle.folder, args).vision != read_chat_spec(oracle.folder).vision
