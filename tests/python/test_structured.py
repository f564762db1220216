"""Structured output through `LLM`."""

import json
import re

import checkpoints
import pytest
from running import complete, load, one_line_error, wait_until_idle
from schemas import SCHEMAS, record

from octavo import SamplingParams
from octavo import StructuredOutputsParams as Structure

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model)


def sample_in_a_crowd(model, device, max_tokens):
    """Ten answers to each schema, with small steps, few pages and unconstrained neighbours."""
    llm = load(model, device=device, max_num_batched_tokens=48, num_gpu_blocks_override=64)
    chats, params = [], []
    for seed, (name, schema) in enumerate(SCHEMAS.items()):
        chats += [[{"role": "user", "content": f"Give me a {name} in JSON."}]] * 2
        structure = Structure(json=schema)
        params += [
            SamplingParams(
                n=10, seed=10 * seed, max_tokens=max_tokens, structured_outputs=structure
            ),
            SamplingParams(seed=seed, max_tokens=24, ignore_eos=True),
        ]
    outputs = llm.chat(chats, params, use_tqdm=False)
    preemptions = llm._model.engine.stats().preemptions
    assert preemptions > 0
    wait_until_idle(llm)

    assert all(len(neighbour.outputs[0].token_ids) == 24 for neighbour in outputs[1::2])
    valid = 0
    for schema, output in zip(SCHEMAS.values(), outputs[::2], strict=True):
        for answer in output.outputs:
            if answer.finish_reason != "length":
                assert answer.finish_reason == "stop", answer.stop_reason
                formats = jsonschema.Draft202012Validator.FORMAT_CHECKER
                jsonschema.validate(json.loads(answer.text), schema, format_checker=formats)
                valid += 1
    print(f"{valid} of 200 are valid and the rest end as length, with {preemptions} preemptions")
    return valid


def test_a_real_models_answers_are_valid_or_cut_short(hub_model):
    assert sample_in_a_crowd(hub_model, "cpu", max_tokens=48) >= 150


def test_a_random_models_answers_are_valid_or_cut_short(tiny_model, device):
    assert sample_in_a_crowd(tiny_model, device, max_tokens=200) >= 150


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        (Structure(regex=r"^\d{2}/[a-c]+\n(é|你好)$"), r"[0-9]{2}/[a-c]+\n(é|你好)"),
        (Structure(regex=r"x/ | /y\\"), r"x/ | /y\\"),
        (Structure(choice=["a.b", 'say "🙂"\n', "a", "</s>"]), 'a\\.b|say "🙂"\n|a|</s>'),
        (Structure(json='{"type": "boolean"}'), "true|false"),
    ],
)
def test_regexes_and_choices_match_the_whole_answer(llm, structure, pattern):
    params = SamplingParams(n=16, seed=0, max_tokens=200, structured_outputs=structure)
    answers = llm.generate("the", params, use_tqdm=False)[0].outputs
    assert all(re.fullmatch(pattern, a.text) and a.finish_reason == "stop" for a in answers)
    assert len({answer.text for answer in answers}) > 1


def test_json_object_gives_an_object(llm):
    ((brace,),) = llm._model.tokenizer.encode(["}"], add_special_tokens=False)
    structure = Structure(json_object=True)
    assert complete(llm, "the", structured_outputs=structure, logit_bias={brace: 99}).text == "{}"


def test_any_end_token_may_end_a_complete_answer_and_no_other(model_copy):
    checkpoints.edit_json(model_copy / "config.json", eos_token_id=[checkpoints.EOS, 40])
    structure = Structure(regex=".{3}")
    answer = complete(load(model_copy), "the", structured_outputs=structure, logit_bias={40: 99})
    assert (len(answer.text), answer.token_ids[-1], answer.finish_reason) == (3, 40, "stop")


def test_a_sentencepiece_vocabulary_spells_spaces_and_bytes(model_copy):
    checkpoints.save_tokenizer(model_copy, checkpoints.sentencepiece_tokenizer())
    answer = complete(load(model_copy), "the", structured_outputs=Structure(choice=[" the 🙂"]))
    assert answer.text == " the 🙂"


def test_padding_markers_and_very_long_tokens_are_never_drawn(model_copy):
    tokenizer = checkpoints.byte_level_tokenizer()
    first_added = tokenizer.get_vocab_size()
    tokenizer.add_tokens(["a" * 2000, "<think>"])
    checkpoints.save_tokenizer(model_copy, tokenizer)
    biases = dict.fromkeys(range(first_added, checkpoints.VOCAB_SIZE), 99)
    structure = Structure(regex=".{3000}")
    answer = complete(load(model_copy), "the", structured_outputs=structure, logit_bias=biases)
    assert answer.finish_reason == "length" and max(answer.token_ids) < first_added


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(12_000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"12000": {"type": "null"}}}
    assert complete(llm, "the", structured_outputs=Structure(json=schema)).text == "null"


def test_a_grammar_that_is_too_complex_to_follow_ends_alone(llm):
    hard = Structure(json={"anyOf": [record(**{f"k{i}": {}}) for i in range(2500)]})
    params = [SamplingParams(structured_outputs=s) for s in (hard, Structure(choice=["a"]))]
    failed, fine = (each.outputs[0] for each in llm.generate(["the"] * 2, params, use_tqdm=False))
    assert failed.finish_reason == "error" and "grammar" in failed.stop_reason
    assert (fine.text, fine.finish_reason) == ("a", "stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "JSON schema"),
        ({"json": {"const": {1, 2}}}, "not valid JSON"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"items": {"$ref": "other.json"}}}, "ever fetched"),
        ({"json": {"$ref": "#"}}, "allows no token"),
        ({"json": {"description": "a" * 2**19}}, "limit is 524288"),
        ({"json": record(**{f"k{i}": {} for i in range(401)})}, "limit is 400"),
        ({"json": {"anyOf": [record(a={}, b={})] * 2501}}, "limit is 5000"),
        ({"json": {"pattern": "a?" * 1025}}, "limit is 2048"),
        ({"json": {"anyOf": [{"pattern": c * 2000} for c in "abcdefghi"]}}, "limit is 16384"),
        ({"json": {"multipleOf": 2**20 + 1}}, "multipleOf"),
        ({"json": {"allOf": [{"multipleOf": 10007}, {"multipleOf": 10009}]}}, "multipleOf"),
        ({"json": {"multipleOf": 10007, "anyOf": [{"multipleOf": 10009}]}}, "multipleOf"),
        ({"json": {"enum": [123456789012345678]}}, "rounded"),
        ({"regex": "a?" * 1025}, "limit is 2048"),
        ({"json": {"x-guidance": {"whitespace_pattern": " ?" * 1025}}}, "limit is 2048"),
        ({"choice": ["a" * 2**19, "b"]}, "limit is 524288"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"choice": []}, "choice"),
        ({"choice": "ab"}, "choice"),
    ],
)
def test_a_bad_structure_is_refused_with_its_reason(llm, fields, words):
    with one_line_error(ValueError, words):
        complete(llm, "the", structured_outputs=Structure(**fields))


def test_options_that_cannot_go_with_a_grammar_are_refused(llm, tiny_model):
    structure = Structure(choice=["a"])
    for name, value in (("ignore_eos", True), ("min_tokens", 2)):
        with one_line_error(ValueError, name):
            complete(llm, "the", structured_outputs=structure, **{name: value})
    with one_line_error(ValueError, "StructuredOutputsParams"):
        SamplingParams(structured_outputs={"choice": ["a"]})
    without_text = load(tiny_model, skip_tokenizer_init=True)
    with one_line_error(ValueError, "needs a tokenizer"):
        complete(without_text, {"prompt_token_ids": [5]}, structured_outputs=structure)
