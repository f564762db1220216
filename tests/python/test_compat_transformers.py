"""Models in transformers with `attn_implementation="octavo"`, against its own attention."""

import pytest
import torch
import transformers

import octavo.compat.transformers  # noqa: F401

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "gemma2: soft cap, window": lambda: transformers.Gemma2Config(
        **DECODER, sliding_window=8, attn_logit_softcapping=0.5, query_pre_attn_scalar=32
    ),
    "gpt-oss: sinks": lambda: transformers.GptOssConfig(
        **DECODER, sliding_window=8, num_local_experts=1, num_experts_per_tok=1
    ),
    "bert: not causal": lambda: transformers.BertConfig(**SIZES),
}


def tiny(name, device):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(CONFIGS[name](), attn_implementation="eager")
    return model.to(device, torch.float16).eval()


def assert_same_states(model, call):
    states = []
    for implementation in "eager", "octavo":
        model.set_attn_implementation(implementation)
        with torch.no_grad():
            states.append(call().float())
    assert not torch.equal(*states)
    assert ((states[1] - states[0]).norm(dim=-1) <= 0.01 * states[0].norm(dim=-1)).all()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_models(device, name, padded):
    model = tiny(name, device)
    tokens = torch.randint(1, 99, (3, 21), device=device)
    mask = torch.ones_like(tokens)
    if padded:
        mask[0, :5] = mask[1, -7:] = mask[2, 3:6] = 0
    assert_same_states(
        model, lambda: model(tokens, attention_mask=mask).last_hidden_state[mask.bool()]
    )


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_chunks_and_decodes_over_a_cache(device, static):
    model = tiny("llama", device)
    tokens = torch.randint(1, 99, (2, 21), device=device)

    def in_steps():
        cache = (
            transformers.StaticCache(model.config, 40) if static else transformers.DynamicCache()
        )
        steps = tokens.split([12, 7, 1, 1], dim=1)
        return torch.cat([model(x, past_key_values=cache).last_hidden_state for x in steps], dim=1)

    assert_same_states(model, in_steps)


def test_refusals():
    model = tiny("llama", "cpu")
    model.set_attn_implementation("octavo")
    tokens = torch.ones(1, 4, dtype=torch.int64)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model(tokens)
    with torch.no_grad():
        with pytest.raises(NotImplementedError, match="not bias their scores"):
            model(tokens, attention_mask=torch.rand(1, 1, 4, 4).half())
        with pytest.raises(ValueError, match=r"keys and values are torch\.float32"):
            model.float()(tokens)


def test_real_model_generates_the_same_text(device, hub_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model, padding_side="left")
    prompts = [
        "The capital of France is",
        "def fibonacci(n):",
        "Once upon a time, in a small village by the sea,",
    ]
    batch = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
    texts = []
    for implementation in "sdpa", "octavo":
        model = transformers.AutoModelForCausalLM.from_pretrained(
            hub_model, dtype=torch.float16, attn_implementation=implementation
        )
        tokens = model.to(device).generate(**batch, max_new_tokens=24, do_sample=False)
        texts.append(tokenizer.batch_decode(tokens, skip_special_tokens=True))
    assert texts[1] == texts[0]
    assert "Paris" in texts[1][0]
