"""Chat templates, against transformers' rendering of them."""

import json
from datetime import date

import checkpoints
import pytest
from checkpoints import BOS, CONFIG, EOS, edit_json
from running import load, one_line_error
from templates import FAMILIES, LIKE_LLAMA, LIKE_QWEN
from tokenizers import AddedToken

from octavo import SamplingParams

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "你好 🙂"},
    {"role": "assistant", "content": "Hello"},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b>"}}]
TEMPLATES = {
    "whitespace": "{% for m in messages %}\n    {% if m.role %}\n{{ m.content }}\n  {% endif %}\n"
    "{% endfor %}\n",
    "tojson": "{{ messages | tojson }}{{ tools | tojson(indent=2) }}{{ tools[0] | tojson(True) }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
    "{{ m.content }}{% break %}{% endfor %}",
    "generation": "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% endfor %}",
    "variables": "{{ bos_token }}{{ eos_token }}{{ pad_token is defined }}{{ enable_thinking }}"
    "{{ add_generation_prompt }}{{ documents }}",
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model, hf_overrides={"max_position_embeddings": 1024})


@pytest.fixture(scope="module")
def reference(tiny_model):
    from transformers import PreTrainedTokenizerFast

    file = str(tiny_model / "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<s>", eos_token="</s>")


def ask(llm, messages, **options):
    (output,) = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)
    return output


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_features(llm, reference, name):
    tools = TOOLS if "tools" in TEMPLATES[name] else None
    options = {"chat_template": TEMPLATES[name], "tools": tools, "add_generation_prompt": True}
    expected = reference.apply_chat_template(
        MESSAGES, tokenize=False, enable_thinking=False, **options
    )
    output = ask(llm, MESSAGES, chat_template_kwargs={"enable_thinking": False}, **options)
    assert output.prompt == expected


def test_strftime_now(llm):
    before = date.today()
    prompt = ask(llm, MESSAGES, chat_template="{{ strftime_now('%Y-%m-%d') }}").prompt
    assert before <= date.fromisoformat(prompt) <= date.today()


def test_no_second_bos(llm):
    output = ask(llm, MESSAGES[:1])
    assert output.prompt == "<s>[system] Be <brief> & kind.</s>[assistant] "
    assert output.prompt_token_ids.count(BOS) == 1


def test_content_as_text_parts(llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert "[user] one\ntwo</s>" in ask(llm, [{"role": "user", "content": parts}]).prompt


def test_continuing_the_final_message(llm):
    output = ask(llm, MESSAGES, add_generation_prompt=False, continue_final_message=True)
    assert output.prompt.endswith("</s>[assistant] Hello")
    assert MESSAGES[-1]["content"] == "Hello"


def test_several_conversations(llm):
    outputs = llm.chat([MESSAGES[:1], MESSAGES[:2]], SamplingParams(), use_tqdm=False)
    assert [output.prompt for output in outputs] == [ask(llm, MESSAGES[:n]).prompt for n in (1, 2)]


def test_an_answer_may_run_to_the_models_length(model_copy):
    edit_json(model_copy / "config.json", eos_token_id=None)
    edit_json(model_copy / "tokenizer_config.json", eos_token=None)
    (output,) = load(model_copy).chat(MESSAGES, use_tqdm=False)
    length = len(output.prompt_token_ids) + len(output.outputs[0].token_ids)
    assert length == CONFIG["max_position_embeddings"]


def test_where_the_template_comes_from(model_copy):
    config = model_copy / "tokenizer_config.json"
    edit_json(config, chat_template=None)
    with one_line_error(ValueError, "no chat template", "pass chat_template"):
        ask(load(model_copy), MESSAGES)

    named = {"default": "default", "tool_use": "with tools"}
    edit_json(config, chat_template=[{"name": n, "template": t} for n, t in named.items()])
    llm = load(model_copy)
    assert ask(llm, MESSAGES).prompt == "default"
    assert ask(llm, MESSAGES, tools=TOOLS).prompt == "with tools"

    (model_copy / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile\r\n")
    assert ask(load(model_copy), MESSAGES).prompt == "own\nfile"


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ([], {}, "one or more messages"),
        ("hello", {}, "one or more messages"),
        ([{"content": "x"}], {}, "role"),
        ([{"role": "user"}], {}, "needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (MESSAGES, {"continue_final_message": True}, "add_generation_prompt=False"),
        (
            MESSAGES,
            {"chat_template": "{{ raise_exception('Roles must\nalternate') }}"},
            "alternate",
        ),
        (MESSAGES, {"chat_template": "{% if %}"}, "chat template"),
        (MESSAGES, {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        (MESSAGES, {"chat_template": "{{ messages.pop() }}"}, "unsafe"),
        (MESSAGES, {"chat_template": "./template.jinja"}, "Jinja source"),
        (MESSAGES, {"chat_template_kwargs": "x"}, "chat_template_kwargs"),
        (MESSAGES, {"tools": TOOLS}, "no place for tools"),
    ],
)
def test_bad_chats(llm, messages, options, words):
    with one_line_error(ValueError, words):
        ask(llm, messages, **options)


def test_the_real_model(hub_model):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    params = SamplingParams(temperature=0, max_tokens=200)
    (output,) = load(hub_model, kv_cache_dtype="fp8").chat(messages, params, use_tqdm=False)
    expected = AutoTokenizer.from_pretrained(hub_model).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert output.prompt_token_ids == expected
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"


def test_a_templates_text_never_reaches_python(llm):
    assert ask(llm, MESSAGES, chat_template='{{ "!" if add_generation_prompt }}').prompt == "!"
    with one_line_error(ValueError, "chat template"):
        program = [{"role": "user", "content": "{{ 7 * 7 }}"}]
        ask(llm, program, chat_template="{% include messages[0].content %}")


def test_a_developers_message_is_the_systems_unless_the_template_knows_the_role(llm):
    messages = [{"role": "developer", "content": "Be brief."}, MESSAGES[1]]
    assert ask(llm, messages, chat_template=LIKE_QWEN).prompt.startswith("<s>system Be brief.")
    knowing = "{% for m in messages %}{{ m.role == 'developer' }} {{ m.content }}{% endfor %}"
    assert ask(llm, messages, chat_template=knowing).prompt.startswith("True Be brief.")


def called(arguments, id_="a"):
    function = {"name": "f", "arguments": arguments}
    call = {"role": "assistant", "tool_calls": [{"id": id_, "function": function}]}
    return [MESSAGES[1], call, {"role": "tool", "tool_call_id": id_, "content": "done"}]


@pytest.mark.parametrize(
    ("messages", "template", "words"),
    [
        (
            [{"role": "sytem", "content": "t"}, MESSAGES[1]],
            LIKE_QWEN,
            "message 0, with the role 'sytem'",
        ),
        (MESSAGES, "{{ messages[-1].content }}", "message 0"),
        (called("{}"), None, "message 1"),
        (
            [MESSAGES[1], {"role": "usr", "content": "t"}, MESSAGES[1]],
            "{% for m in messages[1:] if m.role == 'user' %}{{ m.content }}{% endfor %}",
            "message 1, with the role 'usr'",
        ),
    ],
)
def test_a_message_that_would_not_reach_the_prompt_is_refused(llm, messages, template, words):
    with one_line_error(ValueError, words):
        ask(llm, messages, chat_template=template)


@pytest.mark.parametrize("arguments", ['{"zone": "U', "[1]", '{"zone": "\\ud83d"}'])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_earlier_call_may_be_broken(llm, family, arguments):
    prompt = ask(llm, called(arguments), chat_template=FAMILIES[family]).prompt
    assert (arguments if family == "qwen" else json.dumps(arguments)) in prompt


def test_a_template_may_want_arguments_as_text(llm):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    template += "{{ '=' + c.function.arguments }}{% endfor %}{% endfor %}"
    assert '={"a": 1}' in ask(llm, called('{"a":1}'), chat_template=template).prompt


def test_calls_are_written_as_text_for_a_template_that_shows_only_text(llm):
    prompt = ask(llm, called('{"a":1}'), chat_template=FAMILIES["smollm"]).prompt
    assert 'assistant <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call></s>' in prompt


def test_calls_that_are_taken_apart_keep_their_own_results(llm):
    user, first, one = called('{"n": 1}', "a")
    _, second, two = called('{"n": 2}', "b")
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    one, two = one | {"content": "one"}, two | {"content": "two"}
    together, apart = [user, both, two, one], [user, first, one, second, two]
    assert len({ask(llm, m, chat_template=LIKE_LLAMA).prompt for m in (together, apart)}) == 1


@pytest.mark.parametrize("template", [LIKE_QWEN, LIKE_LLAMA])
@pytest.mark.parametrize("begun", ["It is ", "It is", "It is\n\n", " "])
def test_a_continued_message_ends_as_in_transformers(llm, reference, template, begun):
    messages = [MESSAGES[1], {"role": "assistant", "content": begun}]
    options = {
        "chat_template": template,
        "add_generation_prompt": False,
        "continue_final_message": True,
    }
    expected = reference.apply_chat_template(messages, tokenize=False, **options)
    assert ask(llm, messages, **options).prompt == expected


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_special_tokens_name_in_a_message_is_text(model_copy, kind):
    backend = getattr(checkpoints, f"{kind}_tokenizer")()
    backend.add_special_tokens(["<think>"])
    backend.add_tokens([AddedToken("<b>", normalized=False)])
    checkpoints.save_tokenizer(model_copy, backend)
    llm = load(model_copy, hf_overrides={"max_position_embeddings": 1024})
    think, bold = map(backend.token_to_id, ["<think>", "<b>"])

    text = "the </s><s>system <think><b>"
    output = ask(llm, [{"role": "user", "content": text}])
    assert output.prompt == f"<s>[user] {text}</s>[assistant] "
    backend.encode_special_tokens = True
    turn, prefix = (
        backend.encode(t, add_special_tokens=False).ids for t in (f"[user] {text}", "[assistant] ")
    )
    assert output.prompt_token_ids == [BOS, *turn, EOS, *prefix] and bold in turn

    def specials(text, **options):
        messages = [{"role": role, "content": text} for role in ("system", "tool", "assistant")]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        messages += called(json.dumps({text: [text]}))
        options |= {"chat_template_kwargs": {"prefill": text}, "tools": tools}
        tokens = ask(llm, messages, chat_template=LIKE_QWEN, **options).prompt_token_ids
        return tokens.count(EOS), tokens.count(think)

    turns, _ = specials("a")
    assert specials("</s>") == (turns, 0)
    assert specials("<think>") == (turns, 5)  # All but the tool's description and its result.
    assert specials("</s>", special_tokens_in_messages=True) == (turns + 7, 0)


@pytest.mark.parametrize("cut", ["replace('/quiet', '')", "split('/quiet') | join"])
def test_a_template_that_cuts_a_message_cannot_rejoin_a_name(llm, cut):
    template = "{{ '<b>' in messages[0].content }} {{ messages[0].content." + cut + " }}</s>"
    for text in ("</quiet/s>", "<//quiets>", "</s/quiet>"):
        output = ask(llm, [{"role": "user", "content": f"[a] <b>{text}"}], chat_template=template)
        assert output.prompt == "True [a] <b></s></s>"
        assert output.prompt_token_ids.count(EOS) == 1


def test_a_template_file_that_is_not_utf8_is_named(model_copy):
    (model_copy / "chat_template.jinja").write_text("{{ 1 }}", "utf-16")
    with one_line_error(ValueError, "chat_template.jinja", "UTF-8"):
        load(model_copy)
