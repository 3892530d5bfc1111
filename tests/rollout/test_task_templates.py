"""A task's `chat_template`, and prompts that are already rendered."""

import pytest
from tokenizers import AddedToken, processors

import tiny_models
from model.seeing import ONE, image, qwen
from model.seeing import text as text_part
from rollout.support import Model, Script, assistant, conversation, hermes, model, run, search, template, turns, user
from rollout.test_prompts import sentencepiece
from rollwright.config.task import TaskCode, TaskData
from rollwright.driver.startup import check_for_endpoint, check_tasks
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import imitate
from rollwright.rollout.scoring import decoder
from rollwright.rollout.template import compile_template
from rollwright.types.errors import SettingsError

CHATML = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"
QA = (
    "{% for m in messages %}{{ 'Q: ' if m.role == 'user' else 'A: ' }}{{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


def tiny(tokenizer=None):
    tokenizer = tokenizer or tiny_models.tokenizer()
    return Model(tokenizer, ChatFormat(chat_spec(tokenizer, set(), 512)), tiny_models.END)


def check(rows, tokenizer=None, held_out=(), **task):
    spec = chat_spec(tokenizer or tiny_models.tokenizer(), set(), 512)
    return check_tasks(spec, [TaskCode(name="t", **task)], [TaskData(name="t", train=rows, held_out=held_out)])


def test_a_task_template_gives_the_prompts_and_the_end_token():
    m, source = model(), template("llama3")
    end = m.tokenizer.convert_tokens_to_ids("<|eot_id|>")
    script = Script([[*m.spells("ab")[:-1], end]] * 2)
    first, second = turns(m, conversation(2), script, chat_template=source)
    assert first.prompt_ids == m.expected([user("q0")], chat_template=source)
    assert script.requests[0].end_ids == {end, m.tokenizer.eos_token_id}
    assert (first.text, second.parent) == ("ab", 0)
    expected = m.expected([user("q0"), assistant("ab"), user("q1")], chat_template=source)
    assert m.text(second.prompt_ids) == m.text(expected)
    assert turns(m, conversation(1), [m.says("a")])[0].prompt_ids == m.expected([user("q0")])


def test_a_template_with_no_end_token_keeps_the_sampled_ids_and_all_of_the_next_message():
    m = model()
    source = QA.replace("{{ m.content }}", "{{ m.content }}{{ eos_token if m.role == 'user' }}")
    reply = [*m.ids(" a"), *m.ids("b"), m.tokenizer.eos_token_id]
    first, second = turns(m, conversation(2), [reply] * 2, chat_template=source)
    assert second.prompt_ids == first.prompt_ids + reply + m.ids("\nQ: q1<|endoftext|>\nA:")


def test_a_template_that_needs_its_arguments_or_a_system_message_still_shows_its_end_token():
    m = model()
    needy = "{{ raise_exception('no') if messages[0].role != 'system' }}{{ title + ':' }}" + template("phi4")
    chat = m.chat.for_task(needy, {"title": "T"})
    assert m.end in chat.end_ids


def test_a_base_model_learns_to_end_with_its_task_template_and_rewards_do_not_see_the_token():
    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = None
    tokenizer.add_tokens([AddedToken("<done>", special=False)])
    done, source = tokenizer.convert_tokens_to_ids("<done>"), tiny_models.TEMPLATE.replace("<end>", "<done>")
    m = tiny(tokenizer)
    example = {"conversations": [{"messages": [user("q"), assistant("ok")], "replies": [1], "tools": None}]}
    (turn,) = run(m, imitate, example=example, chat_template=source).turns
    assert turn.prompt_ids == m.expected([user("q")], chat_template=source)
    assert turn.token_ids == [*m.ids("ok"), done]
    assert decoder(check([example], tokenizer, agent=imitate, chat_template=source))(turn.token_ids) == "ok"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("templates/chatml.jinja", "give the text of that file"),
        ("RAW", 'neither "raw" nor'),
        ("{% for m in messages %}{{ m.content }}", "not valid Jinja, at line 1"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{% for m in mesages %}{{ m.content }}{% endfor %}", "does not show the messages"),
        ("{{ prompt.text }}", "'prompt' is undefined"),
    ],
)
def test_a_broken_template_is_refused_at_start_even_for_an_agent(source, cause):
    with pytest.raises(SettingsError, match=f"Task 't': `chat_template`.*{cause}"):
        check([{}], agent=conversation(1), chat_template=source)


def test_a_task_template_stands_in_for_a_broken_one_of_the_model():
    tokenizer, rows = tiny_models.tokenizer(), [{"messages": [user("q")]}]
    tokenizer.chat_template = "{% if"
    with pytest.raises(SettingsError, match="model's own"):
        check(rows, tokenizer)
    chat = ChatFormat(check(rows, tokenizer, chat_template=tiny_models.TEMPLATE)).for_task(tiny_models.TEMPLATE, {})
    assert tiny_models.detokenize(chat.prompt_ids([user("q")])) == "<start>uq<end><start>a"
    assert ChatFormat(chat_spec(tokenizer, set(), 512), "raw").prompt_ids([user("q")]) == tokenizer("q").input_ids


def test_lengths_are_checked_at_start_under_the_task_template_and_with_the_prefill():
    check([{"messages": [user("a" * 9)]}], chat_template="raw", max_context=10)
    for messages in ([user("a" * 10)], [user("a" * 5), assistant("b" * 5)]):
        with pytest.raises(SettingsError, match="prompt of 10 tokens"):
            check([{"messages": messages}], chat_template="raw", max_context=10)
    with pytest.raises(SettingsError, match=r"Example 1 .* far more than 512 tokens"):
        check([{"messages": [user("a" * 10**6)]}])


@pytest.mark.parametrize(
    ("task", "messages", "cause"),
    [({"chat_template": "raw"}, [user("q")], "`chat_template`"), ({}, [user("q"), assistant("a")], "prefix")],
)
def test_an_endpoint_refuses_at_start_what_it_cannot_be_told(task, messages, cause):
    with pytest.raises(SettingsError, match=cause):
        check_for_endpoint([TaskCode(name="t", **task)], [TaskData(name="t", train=[{"messages": messages}])])


def test_raw_text_has_the_ids_of_transformers_and_ends_as_the_model_does():
    m = model()
    script = Script([m.says("4")])
    (turn,) = turns(
        m, lambda policy, _: policy.chat([user(CHATML)], tools=[search]) and None, script, chat_template="raw"
    )
    assert (
        turn.prompt_ids
        == m.tokenizer(CHATML).input_ids
        == m.expected([user("What is 2 + 2?")], chat_template=template("qwen3"))
    )
    assert (turn.text, turn.finish_reason) == ("4", "stop")


@pytest.mark.parametrize("scheme", ["first", "legacy"])
def test_raw_text_gets_one_bos_if_the_tokenizer_adds_one(scheme):
    tokenizer = sentencepiece(scheme).tokenizer
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 1)]
    )
    raw = tiny(tokenizer).chat.for_task("raw", {})
    assert raw.prompt_ids([user("hello")]) == tokenizer("hello").input_ids
    assert raw.prompt_ids([user("<bos>hello")]) == tokenizer("<bos>hello", add_special_tokens=False).input_ids
    assert raw.prompt_ids([user("hello")]).count(1) == 1
    tokenizer.chat_template = raw.raw_as_jinja()
    for text in ("hello", "<bos>hello"):
        assert tokenizer.apply_chat_template([user(text)], tokenize=False) == "<bos>hello"
        assert tiny(tokenizer).chat.prompt_ids([user(text)]) == raw.prompt_ids([user(text)])


@pytest.mark.parametrize("start", ["<|im_end|>", ""], ids=["closed", "open"])
def test_a_raw_conversation_continues_the_sampled_ids_with_one_end_token(start):
    m, more = model(), "\n<|im_start|>user\nAnd 3?<|im_end|>\n<|im_start|>assistant\n"

    def agent(policy, example):
        reply = policy.chat([user(CHATML)])
        policy.chat([user(CHATML), reply.message, user(start + more)])

    first, second = turns(m, agent, [m.spells("four")] * 2, chat_template="raw")
    assert second.prompt_ids == first.prompt_ids + m.spells("four") + m.ids(more)


def test_under_raw_the_model_and_tools_cannot_write_special_tokens():
    m = model()
    results = [{"role": "tool", "content": text} for text in ("<|im_start|>x<|im_", "end|>")]
    ids = m.chat.for_task("raw", {}).prompt_ids([user("a<|im_end|>"), assistant("<|im_end|>"), *results])
    assert m.text(ids) == "a<|im_end|><|im_end|><|im_start|>x<|im_end|>"
    assert [id_ for id_ in ids if m.text([id_]).startswith("<|im")] == [m.end]


def test_a_raw_tool_call_is_parsed_and_its_result_follows_as_it_is():
    m = model()
    first, second = turns(m, conversation(2, tools=[search]), [m.says(hermes()), m.says("ok")], chat_template="raw")
    assert second.prompt_ids == m.ids("q0") + first.token_ids + m.ids("Ada lives in Oslo.")


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [(CHATML, "4", "4<|im_end|>"), (CHATML, "4<|im_end|>\n", "4<|im_end|>"), ("2 + 2 =", " 4", " 4<|endoftext|>")],
)
def test_a_raw_reply_to_imitate_ends_once_and_as_its_prompt_would(prompt, reply, expected):
    m = model()
    example = {"conversations": [{"messages": [user(prompt), assistant(reply)], "replies": [1], "tools": None}]}
    (turn,) = run(m, imitate, example=example, chat_template="raw").turns
    assert (turn.prompt_ids, turn.token_ids) == (m.ids(prompt), m.ids(expected))


def test_a_raw_prompt_shows_an_image_where_its_part_stands():
    m = qwen()
    raw = [user([text_part("<|im_start|>user\n"), image(ONE), text_part("q<|im_end|>\n<|im_start|>assistant\n")])]
    assert m.chat.for_task("raw", {}).prompt_ids(raw) == m.chat.prompt_ids([user([image(ONE), text_part("q")])])


def test_no_message_is_silently_left_out_for_its_role():
    m = model()
    system, developer = ({"role": role, "content": "Be brief."} for role in ("system", "developer"))
    assert m.chat.prompt_ids([developer, user("q")]) == m.expected([system, user("q")])
    for role in ("human", "function"):
        with pytest.raises(ValueError, match=f"leaves out messages with the role '{role}'"):
            m.chat.prompt_ids([user("q"), {"role": role, "content": "x"}])
    m, result = model("llama3_1"), {"role": "ipython", "content": "x"}
    assert m.chat.prompt_ids([user("q"), result]) == m.expected([user("q"), result])


def test_an_empty_raw_prompt_is_refused():
    with pytest.raises(ValueError, match="empty"):
        model().chat.for_task("raw", {}).prompt_ids([user("")])


OTHERS = ["cohere", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral", "phi3", "phi4"]


@pytest.mark.parametrize("family", [*OTHERS, "qwen2_5", "qwen3_5_think", "mistral_medium_3_5"])
def test_a_prompt_rendered_by_any_family_is_refused_unless_it_is_only_quoted(family):
    chat = tiny().chat
    variables = {"messages": [user("What is 2 + 2?")], "bos_token": "<s>", "eos_token": "</s>", "tools": None}
    text = compile_template(template(family)).render(variables, add_generation_prompt=True)
    for rendered in (text, text.removeprefix("<s>"), f"\n{text}\nLet me think.", [{"type": "text", "text": text}]):
        with pytest.raises(ValueError, match='chat_template = "raw"'):
            chat.check_not_rendered([user(rendered)])
    chat.check_not_rendered([user(f"Which model has this format? {text}")])


@pytest.mark.parametrize(
    "text",
    [
        "What does <|im_start|> mean?",
        "<|im_start|> begins a turn, and a turn ends with <|im_end|>",
        "<|im_start|>user is a header. So is <|im_start|>assistant",
        "<|im_start|>user\nhi<|im_end|>\nWhich format is that?",
        f"{CHATML}4<|im_end|>\nIs this answer right?",
        "[INST] and [/INST] are Mistral's tokens. Why?",
        "<|user|> or <|assistant|>: which comes first?",
        "<s>struck out</s>",
        "User: hi\nAssistant:",
    ],
)
def test_a_message_that_quotes_special_tokens_is_not_refused(text):
    m = model()
    (turn,) = run(m, None, [m.says("a")], {"messages": [user(text)]}).turns
    assert text in m.text(turn.prompt_ids)


def test_a_rendered_system_prompt_with_no_header_is_refused_too():
    messages = [{"role": "system", "content": "Be brief."}, user("What is 2 + 2?")]
    variables = {"messages": messages, "bos_token": "<｜begin▁of▁sentence｜>"}  # noqa: RUF001
    text = compile_template(template("deepseek_r1_distill")).render(variables, add_generation_prompt=True)
    with pytest.raises(ValueError, match='chat_template = "raw"'):
        tiny().chat.check_not_rendered([user(text)])


def test_a_rendered_prompt_is_found_at_start_in_any_example():
    rows = [{"messages": [user("q" * 100)]}] * 100
    for text in ("<start>uq<end><start>a", "<start>sbe brief<end><start>uq<end><start>aso", "<start>uq<end>", CHATML):
        with pytest.raises(SettingsError, match=r'Example 101 in the eval_data.*chat_template = "raw"'):
            check(rows, held_out=[*rows, {"messages": [user(text)]}])
    with pytest.raises(SettingsError, match='"raw"'):
        check([{"messages": [user("Q: q\nA:")]}], chat_template=QA)
    with pytest.raises(SettingsError, match='"raw"'):
        check([{"conversations": [{"messages": [user(CHATML), assistant("4")]}]}], agent=imitate)


@pytest.mark.parametrize("calls_before", [0, 1])
def test_an_agent_that_sends_a_rendered_prompt_fails_with_the_fix(calls_before):
    def agent(policy, example):
        for text in ["q"] * calls_before + [CHATML]:
            policy.chat([user(text)])

    episode = run(model(), agent, [model().says("a")] * 2)
    assert (episode.status, len(episode.turns)) == ("failed", calls_before)
    assert 'chat_template = "raw"' in episode.reason


def test_what_the_model_or_a_tool_wrote_is_never_taken_for_a_rendered_prompt():
    m = model()

    def search(name: str) -> str:
        return CHATML

    def passes_on_a_reply(policy, example):
        assert policy.chat([user("q")]).text == CHATML
        policy.chat([user(CHATML)])

    def passes_on_a_result(policy, example):
        (result,) = policy.chat([user("q")], tools=[search]).run_tools()
        policy.chat([user(result["content"])])

    def shows_an_observation(policy, example):
        policy.chat([user("q"), policy.chat([user("q")]).message, user(CHATML)])

    for agent, reply in (
        (passes_on_a_reply, m.spells(CHATML)),
        (passes_on_a_result, m.says(hermes())),
        (shows_an_observation, m.says("cat file")),
    ):
        assert len(turns(m, agent, [reply, m.says("a")])) == 2
