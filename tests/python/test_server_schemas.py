"""The schemas that clients' libraries write, as tools and as formats."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pytest
from schemas import FLAG, SMALL, record
from serving import CHAT, HELLO
from test_server_agents import NO_THOUGHT, jsonschema, pydantic, start_agent

Field = pydantic.Field


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    barks: bool


class Chain(pydantic.BaseModel):
    next: "Chain | None" = None


FIELD_TYPES = [
    *(str, int, bool, bytes, Any, int | None, Colour, Literal[1, "a"], Chain),
    *(list[int], set[Colour], tuple[int, str], dict[str, int], dict[Colour, bool]),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, decimal.Decimal),
    *(uuid.UUID, pydantic.UUID4, pathlib.Path, pydantic.SecretStr, pydantic.AnyUrl),
    *(ipaddress.IPv4Address, pydantic.IPvAnyAddress, pydantic.Base64Bytes, pydantic.PositiveInt),
    Annotated[float, Field(gt=0, le=1)],
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[str, Field(pattern=r"^[a-c]{2}\d$")],
    Annotated[Cat | Dog, Field(discriminator="kind")],
]


@pytest.fixture(scope="module")
def agent(tiny_model, tmp_path_factory):
    with start_agent(tiny_model, tmp_path_factory.mktemp("agent"), "hermes added") as agent:
        yield agent


def calling(parameters, **function):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **function}}
    return {"messages": HELLO, "tools": [tool], "tool_choice": "required", **NO_THOUGHT}


def arguments(agent, body, n=6):
    """Of the calls that end in time. Biases keep the random model's values short."""
    biases = {agent.token_of(letter): 7 for letter in '"}]'}
    draws = {"n": n, "seed": 0, "max_tokens": 250, "logit_bias": biases, "temperature": 2}
    choices = agent.server.ask(CHAT, body | draws | {"parallel_tool_calls": False})["choices"]
    calls = [call for choice in choices for call in choice["message"].get("tool_calls", ())]
    assert len(calls) >= n // 2
    return [json.loads(call["function"]["arguments"]) for call in calls]


@pytest.mark.parametrize("kind", FIELD_TYPES, ids=lambda kind: str(kind)[:40])
def test_pydantics_common_fields_are_accepted_and_answers_validate(agent, kind):
    forbid = pydantic.ConfigDict(extra="forbid")
    schema = pydantic.create_model(
        "Arguments", __config__=forbid, value=(kind, ...)
    ).model_json_schema()
    is_set = "uniqueItems" in json.dumps(schema)
    adapter = pydantic.TypeAdapter(kind)
    for answer in arguments(agent, calling(schema, strict=not is_set)):
        if not is_set:
            jsonschema.validate(answer, schema)
        # These three take less than their schemas allow: any string, a URI, a duration of any size.
        if kind not in (decimal.Decimal, pydantic.AnyUrl, datetime.timedelta):
            adapter.validate_json(json.dumps(answer["value"]))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": FLAG},
        {"oneOf": [{"const": 1, "title": "one"}, {"const": 2}, {"type": "null"}]},
        {"type": "integer", "format": "int64", "minimum": 2**63 - 5000, "maximum": 2**63 - 1},
        {"type": "integer", "exclusiveMinimum": 2**53, "maximum": 2**53 + 3},
        {"type": "integer", "minimum": 123456789012345665, "maximum": 123456789012345695},
        {"type": "integer", "minimum": 10**18 + 1},
        {"type": "array", "items": FLAG, "uniqueItems": False},
    ],
)
def test_what_can_be_said_in_other_words_is_enforced_even_if_strict(agent, schema):
    for answer in arguments(agent, calling(record(value=schema), strict=True), n=12):
        jsonschema.validate(answer["value"], schema)


@pytest.mark.parametrize(
    ("keyword", "value", "rest"),
    [
        ("uniqueItems", True, {"type": "array", "items": SMALL, "maxItems": 2}),
        ("format", "colour", {"type": "string", "maxLength": 3}),
        ("pattern", "^(?!x).*$", {"type": "string", "maxLength": 3}),
        ("maximum", 2**64 - 1, {"enum": [1, 2]}),
        ("not", {"const": 3}, SMALL),
        ("patternProperties", {"^a": FLAG, "^ab": FLAG}, {"type": "object"}),
        ("patternProperties", {"^(?!x)": FLAG}, {"type": "object"}),
        ("minProperties", 1, {"type": "object", "properties": {"a": FLAG}}),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_logged(agent, keyword, value, rest):
    schema = record(value=rest | {keyword: value})
    status, message = agent.server.refusal(CHAT, calling(schema, strict=True))
    assert status == 400 and "tool 'f'" in message and keyword in message
    for answer in arguments(agent, calling(schema)):
        jsonschema.validate(answer["value"], rest)
    agent.server.logged(f"not enforced: {keyword} of the tool 'f'")

    def formatted(strict):
        form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        return {"messages": HELLO, "response_format": form, "max_tokens": 1}

    assert keyword in agent.server.refusal(CHAT, formatted(True))[1]
    agent.server.ask(CHAT, formatted(False))
    agent.server.logged(f"not enforced: {keyword} of response_format")


def test_patterns_of_names_are_enforced_unless_they_overlap(agent):
    def closed(*regexes):
        names = {"patternProperties": dict.fromkeys(regexes, FLAG), "additionalProperties": False}
        return {"type": "object", "minProperties": 1, **names}

    apart, overlapping = closed("^[a-c]$", "^[x-z]$"), closed("^[a-c]$", "^[c-e]$")
    for answer in arguments(agent, calling(apart)):
        jsonschema.validate(answer, apart)
    agent.server.ask(CHAT, calling(overlapping) | {"max_tokens": 1})


def test_divisors_that_are_round_or_never_meet_are_allowed(agent):
    fields = {f"by{n}": {"type": "integer", "multipleOf": n} for n in (10007, 10009, 10**9)}
    agent.server.ask(CHAT, calling(record(**fields), strict=True) | {"max_tokens": 1})


def test_dates_are_in_the_calendar(agent):
    for text, is_real in [
        ("2024-02-29", True),
        ("2000-02-29", True),
        ("1900-02-29", False),
        ("0000-01-01", False),
    ]:
        schema = {"format": "date", "allOf": [{"pattern": f"^{text}$"}], "type": "string"}
        body = {"messages": HELLO, "structured_outputs": {"json": schema}, **NO_THOUGHT}
        assert agent.server.fetch(CHAT, body)[0] == (200 if is_real else 400)


def test_branches_that_overlap_or_a_broken_schema_name_their_tool(agent):
    overlapping = record(value={"oneOf": [SMALL, {"const": 3}]})
    for body in (calling(overlapping, strict=True), calling(record(value={"type": "colour"}))):
        status, message = agent.server.refusal(CHAT, body)
        assert status == 400 and "tool 'f'" in message
    assert arguments(agent, calling(overlapping))
    agent.server.logged("not enforced: oneOf")


@pytest.mark.parametrize("schema", [{"enum": [123456789012345678]}, {"const": {"a": [2**53 + 1]}}])
def test_a_constant_that_would_be_rounded_is_refused(agent, schema):
    plain = {"messages": HELLO, "structured_outputs": {"json": schema}}
    for body in (plain, calling(record(value=schema))):
        status, message = agent.server.refusal(CHAT, body)
        assert status == 400 and "rounded" in message


def test_a_format_without_a_schema_is_any_object(agent):
    form = {"type": "json_schema", "json_schema": {"name": "a"}}
    fields = {"logit_bias": {agent.token_of("}"): 99}, **NO_THOUGHT}
    assert agent.reply(response_format=form, **fields)[1] == "{}"
