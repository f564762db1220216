"""Chat templates, against transformers' rendering of them."""

from datetime import date

import pytest
from checkpoints import BOS, CONFIG, edit_json
from running import load, one_line_error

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
