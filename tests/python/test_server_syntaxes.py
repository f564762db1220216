"""Each model's syntax through a real server and engine, in every dialect."""

import contextlib
import json
import shutil

import checkpoints
import pytest
from schemas import FLAG, SMALL, TEXT, record
from scripted import PROGRAM, Scripted
from serving import ROOMY, serve
from syntaxes import FAMILIES, backend_of, written

jsonschema = pytest.importorskip("jsonschema")

SCHEMA = record(id=TEXT, lines=SMALL, sure=FLAG)
ARGUMENTS = [{"id": "007", "lines": 7, "sure": True}, {"id": 'é "1"\n', "lines": 0, "sure": False}]
ASK = [{"role": "user", "content": "Go."}]
FLAGS = ("--tool-call-parser", "auto", "--reasoning-parser", "auto", "--stream-tool-arguments")


@pytest.fixture(scope="module", params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("syntax") / "model")
    checkpoints.save_tokenizer(folder, backend_of(FAMILIES[name]))
    (folder / "chat_template.jinja").write_text(FAMILIES[name].template)
    checkpoints.write_json(script := folder / "script.json", {})
    with (
        serve(folder, *ROOMY, *FLAGS, program=(PROGRAM, script)) as server,
        contextlib.ExitStack() as held,
    ):
        yield Scripted(server, script, held)


def chat(model, strict=False, messages=ASK, **fields):
    """Each of these gives a whole reply and then a streamed one: thought, text and arguments."""
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": strict}}
    ask = {
        "model": "tiny",
        "messages": messages,
        "seed": 0,
        "extra_body": {"tools": [tool], **fields},
    }
    with model.openai.chat.completions.stream(**ask) as stream:
        *_, last = (event for event in stream if event.type == "chunk")
    for answer in (model.openai.chat.completions.create(**ask), last.snapshot):
        said = answer.choices[0].message
        calls = [call.function.arguments for call in said.tool_calls or ()]
        yield getattr(said, "reasoning", None) or "", said.content or "", calls


def responses(model, strict):
    tool = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": strict}
    ask = {"model": "tiny", "input": ASK, "tools": [tool]}
    with model.openai.responses.stream(**ask) as stream:
        streamed = stream.get_final_response()
    for answer in (model.openai.responses.create(**ask), streamed):
        thought = "".join(i.content[0].text for i in answer.output if i.type == "reasoning")
        calls = [item.arguments for item in answer.output if item.type == "function_call"]
        yield thought, answer.output_text, calls


def messages(model, strict):
    tool = {"name": "f", "input_schema": SCHEMA, "strict": strict}
    ask = {"model": "tiny", "messages": ASK, "tools": [tool], "max_tokens": 999}
    with model.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for answer in (model.anthropic.messages.create(**ask), streamed):
        blocks = answer.content
        thought, text = (
            "".join(getattr(b, key, "") for b in blocks) for key in ("thinking", "text")
        )
        calls = [json.dumps(b.input, ensure_ascii=False) for b in blocks if b.type == "tool_use"]
        yield thought, text, calls


def thought_and_text(name):
    return "Hm." * bool(FAMILIES[name].thoughts), "So." * FAMILIES[name].has_text_beside_calls


@pytest.mark.parametrize("dialect", [chat, responses, messages])
def test_thoughts_text_and_calls_reach_the_client(name, model, dialect):
    model.says(written(name, *thought_and_text(name), [("f", each) for each in ARGUMENTS]))
    calls = [json.dumps(each, ensure_ascii=False) for each in ARGUMENTS]
    assert list(dialect(model, False)) == [(*thought_and_text(name), calls)] * 2


def test_a_strict_tools_grammar_lets_the_markers_through(name, model):
    said = written(name, *thought_and_text(name), [("f", ARGUMENTS[0])])
    model.says(said.replace(', "id": "a1b2c3d4e"', "").replace("'", '"'))
    assert (
        list(responses(model, True)) == [(*thought_and_text(name), [json.dumps(ARGUMENTS[0])])] * 2
    )


def test_a_random_model_makes_a_valid_call_when_one_is_required(model):
    model.says({})
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_token_budget": 3}
    for _, text, (arguments,) in chat(model, max_tokens=999, **fields):
        jsonschema.validate(json.loads(arguments), SCHEMA)
        assert not text


def test_a_call_cut_short_keeps_what_was_written_and_can_be_sent_back(name, model):
    model.says(written(name, calls=[("f", {"id": "7" * 300})]))
    whole, streamed = chat(model, max_tokens=200)
    _, text, (arguments,) = whole
    assert whole == streamed and not text
    assert arguments.startswith('{"id": "777') and arguments.endswith("7")

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    history = [*ASK, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "Not JSON."})
    model.says(written(name, text="Sorry."))
    assert list(chat(model, messages=history)) == [("", "Sorry.", [])] * 2


def test_usage_counts_the_thought(name, model):
    model.says(written(name, "§" * 50, "Yes."))
    answer = model.openai.chat.completions.create(model="tiny", messages=ASK)
    count = answer.usage.completion_tokens_details.reasoning_tokens
    assert 100 <= count < 110 if FAMILIES[name].thoughts else count == 0  # Two tokens a letter.
