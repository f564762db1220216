"""What scripts written for vLLM call."""

import dataclasses

import pytest
import transformers
from checkpoints import edit_json, write_json
from running import complete, ids, load, one_line_error, run_python

import octavo
from octavo import SamplingParams, TokensPrompt

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好 cat"}]

BASIC = """
import sys
from vllm import LLM, SamplingParams

llm = LLM(model=sys.argv[1], gpu_memory_utilization=0.2)
for output in llm.generate(["the cat", "a dog"], SamplingParams(temperature=0.8, top_p=0.95)):
    print(ascii(output.prompt), len(output.outputs[0].token_ids) > 0)
"""
CHAT = """
from vllm import LLM, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
EngineArgs.add_cli_args(parser)
parser.set_defaults(model="absent/model")
parser.add_argument_group("Sampling").add_argument("--max-tokens", type=int)
args = vars(parser.parse_args())
max_tokens = args.pop("max_tokens")
llm = LLM(**args)
params = llm.get_default_sampling_params()
params.max_tokens, params.ignore_eos = max_tokens, True
talk = [{"role": "user", "content": "the cat"}]
outputs = llm.chat(talk, params, use_tqdm=False) + llm.chat([talk] * 2, params, use_tqdm=True)
print([len(output.outputs[0].token_ids) for output in outputs])
"""
STREAMING = """
import asyncio, sys
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

async def main():
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=sys.argv[1], enforce_eager=True))
    params = SamplingParams(max_tokens=9, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    try:
        for name in ("one", "two"):
            tokens = []
            stream = engine.generate(request_id=name, prompt="a", sampling_params=params)
            async for output in stream:
                tokens += output.outputs[0].token_ids
                if output.finished:
                    break
            print(name, len(tokens))
    finally:
        engine.shutdown()

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def llm(tiny_model):
    return load(tiny_model)


@pytest.mark.parametrize(
    ("script", "arguments", "printed"),
    [
        (BASIC, "{}", "'the cat' True\n'a dog' True\n"),
        (CHAT, "--model {} -tp 1 --max_tokens 5 --async-scheduling", "[5, 5, 5]\n"),
        (STREAMING, "{}", "one 9\ntwo 9\n"),
    ],
    ids=["basic", "chat", "streaming"],
)
def test_a_script_runs_with_only_its_imports_changed(tiny_model, script, arguments, printed):
    changed = script.replace("from vllm", "from octavo")
    status, out, err = run_python("-c", changed, *arguments.format(tiny_model).split())
    assert (status, out) == (0, printed), err


def test_every_form_of_a_prompt(llm):
    tokens = llm.get_tokenizer().encode("the cat")
    expected = complete(llm, "the cat", **GREEDY)
    forms = [tokens, [tokens], TokensPrompt(prompt_token_ids=tokens), {"prompt": "the cat"}]
    assert all(complete(llm, form, **GREEDY) == expected for form in forms)
    (output,) = llm.generate(ids(tokens) | {"prompt": "label"}, lora_request=None, priority=[0])
    assert (output.prompt, output.prompt_token_ids) == ("label", tokens)
    with one_line_error(TypeError, "lora_request", "no LoRA"):
        llm.generate("a", lora_request=object())
    with one_line_error(ValueError, "priority is 1", "scheduling_policy"):
        llm.chat(CONVERSATION, priority=[1])


def test_salts_and_a_reset_keep_prefixes_apart(tiny_model):
    llm = load(tiny_model)

    def cached(**more):
        return llm.generate(ids(range(40)) | more, use_tqdm=False)[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32, 0, 32]
    assert llm.reset_prefix_cache()
    assert [cached(), cached(cache_salt="a"), cached()] == [0, 0, 32]


def test_tokens_without_text(llm):
    plain = complete(llm, "the cat", logprobs=1, **GREEDY)
    bare = complete(llm, "the cat", logprobs=1, detokenize=False, **GREEDY)
    assert (bare.text, bare.token_ids) == ("", plain.token_ids) and plain.text
    assert {entry.decoded_token for each in bare.logprobs for entry in each.values()} == {None}
    with one_line_error(ValueError, "stop strings need the text"):
        SamplingParams(stop="a", detokenize=False)


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], logit_bias={1: 2.0})
    clone = params.clone()
    assert clone == params
    clone.stop.append("b")
    assert params.stop == ["a"]


def test_engine_args_are_an_llms_options(tiny_model):
    import torch

    args = octavo.EngineArgs(tiny_model, dtype=torch.float16, device="cpu", async_scheduling=True)
    args.max_model_len = args.num_gpu_blocks_override = 32
    for llm in (octavo.LLM.from_engine_args(args), octavo.LLM(**dataclasses.asdict(args))):
        assert (llm._model.dtype, llm._model.max_model_len) == ("float16", 32)


def test_the_tokenizer_agrees_with_transformers(hub_model):
    ours = load(hub_model, load_format="dummy", hf_overrides={"num_hidden_layers": 1})
    theirs = transformers.AutoTokenizer.from_pretrained(hub_model)
    text = "Héllo <|im_end|> 你好,  world"
    tokens = theirs.encode(text)
    uses = [
        len,
        lambda t: (t.vocab_size, t.chat_template, t.get_vocab()),
        lambda t: (t.bos_token, t.eos_token_id, t.pad_token, t.unk_token_id),
        lambda t: (t.encode(text), t.tokenize(text), t(text).input_ids, dict(t([text, "a"]))),
        lambda t: (t.decode(tokens), t.decode(tokens[0]), t.batch_decode([tokens], True)),
        lambda t: (t.convert_ids_to_tokens(tokens), t.convert_tokens_to_ids(["a", "no such"])),
        lambda t: t.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True),
        lambda t: dict(t.apply_chat_template(CONVERSATION)),
        lambda t: t.apply_chat_template([CONVERSATION] * 2, return_dict=False),
    ]
    assert [use(ours.get_tokenizer()) for use in uses] == [use(theirs) for use in uses]
    with one_line_error(TypeError, "return_tensors"):
        ours.get_tokenizer().apply_chat_template(CONVERSATION, return_tensors="pt")
    with one_line_error(AttributeError, "pass chat_template="):
        ours.get_tokenizer().chat_template = "{{ messages }}"


def test_where_sampling_defaults_come_from(model_copy, tmp_path, caplog):
    stored = {"temperature": 0.5, "top_k": 7, "do_sample": False, "eos_token_id": 77}
    write_json(model_copy / "generation_config.json", stored | {"frequency_penalty": 1})
    (other := tmp_path / "other").mkdir()
    write_json(other / "generation_config.json", {"top_p": 0.25, "frequency_penalty": 2})

    def defaults(**options):
        llm = load(model_copy, **options)
        assert (77 in llm._model.end_token_ids) == (options.get("generation_config") != other)
        return llm.get_default_sampling_params()

    assert defaults() == SamplingParams(temperature=0, top_k=7)
    assert defaults(generation_config="vllm") == SamplingParams()
    assert defaults(generation_config=other) == SamplingParams(top_p=0.25, frequency_penalty=2)
    overrides = {"do_sample": True, "presence_penalty": 1.5, "num_beams": 2}
    assert defaults(override_generation_config=overrides) == SamplingParams(
        temperature=0.5, top_k=7, presence_penalty=1.5
    )
    assert "num_beams has no effect" in caplog.text
    with one_line_error(ValueError, "override_generation_config", "top_p"):
        defaults(override_generation_config={"top_p": 2})
    with one_line_error(FileNotFoundError, "generation_config must be auto, vllm or a folder"):
        defaults(generation_config="none")


def test_max_logprobs(tiny_model):
    llm = load(tiny_model, max_logprobs=2)
    assert len(complete(llm, "a", logprobs=2, **GREEDY).logprobs[0]) == 2
    with one_line_error(ValueError, "prompt_logprobs", "max_logprobs (2)"):
        complete(llm, "a", prompt_logprobs=3)
    with one_line_error(ValueError, "max_logprobs", "from 0 to 20"):
        load(tiny_model, max_logprobs=-1)


def test_an_automatic_length_is_what_the_memory_holds(model_copy):
    edit_json(model_copy / "config.json", max_position_embeddings=2**21, num_hidden_layers=64)
    options = {"load_format": "dummy", "device": "cpu", "gpu_memory_utilization": 0.05}
    with one_line_error(MemoryError, "lower max_model_len"):
        octavo.LLM(model_copy, **options)
    llm = octavo.LLM(model_copy, max_model_len="auto", **options)
    assert 16 <= llm._model.max_model_len == llm._model.engine.info().token_capacity < 2**21
    assert len(complete(llm, "a", **GREEDY).token_ids) == 8
