import pytest
from msgspec.structs import replace

from rollwright.model.loading import load_policy_model
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from rollwright.types.tokens import Tokens
from tiny_models import END, VOCABULARY, detokenize

CHOICES = [[4, 5, 9, 9, END], [4, 6, 9, 3, END], [4, 6, 9, 4, END], [7, 9, 9, 3, END]]
REQUESTS = {
    "length": Request(prompt_ids=[3, 4], max_tokens=6),
    "choices": Request(prompt_ids=[3], max_tokens=9, end_ids=frozenset({END}), choice_ids=CHOICES),
    "stop": Request(prompt_ids=[5], max_tokens=30, stop=tuple(a + b for a in VOCABULARY[3:9] for b in VOCABULARY[3:])),
}


def head(reply, count):
    return Tokens(reply.token_ids[:count], reply.logprobs[:count], reply.versions[:count])


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_reply_goes_on_from_any_point_as_if_unbroken(tiny, name, kind):
    request = REQUESTS[kind]
    sampler = Sampler(load_policy_model(tiny(name)), detokenize, cache_tokens=request.max_tokens + 1)
    (whole,) = sampler.run_now([request])
    assert whole.finish_reason == ("length" if kind == "length" else "stop")
    sampler.version, length = 1, len(whole.token_ids)
    for cut in range(length + 1):
        (reply,) = sampler.run_now([replace(request, begun=head(whole, cut))])
        assert (reply.token_ids, reply.finish_reason) == (whole.token_ids, whole.finish_reason)
        assert reply.logprobs[:cut] == whole.logprobs[:cut]
        assert reply.logprobs == pytest.approx(whole.logprobs, abs=1e-4)
        assert reply.versions == [0] * cut + [1] * (length - cut)


def test_each_new_token_of_an_unfinished_reply_is_reported_once(tiny):
    sampler = Sampler(load_policy_model(tiny()), detokenize)
    sampler.add("reply", replace(REQUESTS["length"], begun=Tokens([7], [-1.0], [0])))
    assert sampler.gained() == {}
    sampler.step()
    first = sampler.gained()
    sampler.step()
    sampler.load_weights(1, sampler.policy_model.trainable())
    second = sampler.gained()
    assert sampler.gained() == {}
    while not (done := sampler.step()):
        pass
    reply = done["reply"]
    assert first == {"reply": Tokens(reply.token_ids[1:2], reply.logprobs[1:2], [0])}
    assert second == {"reply": Tokens(reply.token_ids[2:3], reply.logprobs[2:3], [0])}
    assert sampler.gained() == {}


@pytest.mark.parametrize("begun", [Tokens([3], [], [0]), Tokens([3] * 7, [0.0] * 7, [0] * 7)])
def test_a_begun_reply_that_cannot_be_right_is_refused(tiny, begun):
    with pytest.raises(ValueError, match="begun reply"):
        Sampler(load_policy_model(tiny()), detokenize).add(0, replace(REQUESTS["length"], begun=begun))
