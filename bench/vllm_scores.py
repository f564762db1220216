"""How far vLLM's log-probabilities with an FP8 cache are from its own with a 16-bit cache.

    python bench/vllm_scores.py MODEL --text TEXT --save own.json
    python bench/vllm_scores.py MODEL --text TEXT --save octavo.json \\
        --options '{"attention_backend": "OCTAVO"}'
    python bench/vllm_scores.py MODEL --compare own.json octavo.json \\
        --options '{"enforce_eager": true}'

A run scores pieces of the text as chunked prompts, and continues each greedily, so that decodes are
measured too. `--compare` scores each run's prompts and answers again with a 16-bit cache.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import vllm

FORMAT_VERSION = 1
PIECES = 32
PROMPT_TOKENS = 1024
ANSWER_TOKENS = 128
OPTIONS = {
    "max_model_len": 2 * PROMPT_TOKENS,
    "max_num_batched_tokens": 256,
    "max_num_seqs": PIECES,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
}


def score(llm: vllm.LLM, prompts: Sequence[list[int]], answer_tokens: int) -> list[dict[str, Any]]:
    """Each prompt's tokens and its answer's, with the log-probability of all but the first."""
    params = vllm.SamplingParams(
        temperature=0, max_tokens=answer_tokens, ignore_eos=True, prompt_logprobs=0, logprobs=0
    )
    scored = []
    for result in llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False):
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        tables = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        logprobs = [table[token].logprob for token, table in zip(tokens[1:], tables, strict=True)]
        scored.append({"tokens": tokens, "logprobs": logprobs})
    return scored


def save_run(llm: vllm.LLM, text: Path, out: Path) -> None:
    tokens = llm.get_tokenizer().encode(text.read_text())
    if len(tokens) < PIECES * PROMPT_TOKENS:
        raise SystemExit(f"{text} has {len(tokens):,} tokens of {PIECES * PROMPT_TOKENS:,} needed")
    prompts = [tokens[i * PROMPT_TOKENS : (i + 1) * PROMPT_TOKENS] for i in range(PIECES)]
    report = {
        "format": "octavo-vllm-scores",
        "format_version": FORMAT_VERSION,
        "pieces": score(llm, prompts, ANSWER_TOKENS),
        "accepted_drafts": sum(
            m.value for m in llm.get_metrics() if m.name == "vllm:spec_decode_num_accepted_tokens"
        ),
    }
    out.write_text(json.dumps(report))


def compare_run(llm: vllm.LLM, path: Path) -> None:
    report = json.loads(path.read_text())
    again = score(llm, [piece["tokens"] for piece in report["pieces"]], 1)

    def rms(first: int, count: int) -> float:
        part = slice(first, first + count)
        distances = [
            math.dist(piece["logprobs"][part], exact["logprobs"][part])
            for piece, exact in zip(report["pieces"], again, strict=True)
        ]
        return math.hypot(*distances) / math.sqrt(PIECES * count)

    print(
        f"{path.stem}: RMS difference {rms(0, PROMPT_TOKENS - 1):.4f} in prompts and "
        f"{rms(PROMPT_TOKENS - 1, ANSWER_TOKENS):.4f} in answers; "
        f"{report['accepted_drafts']:,} drafts accepted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--options", type=json.loads, default={}, help="more options for LLM")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--text", type=Path)
    task.add_argument("--compare", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--save", type=Path, default=Path("scores.json"), metavar="RUN")
    args = parser.parse_args()
    cache = {"kv_cache_dtype": "fp8" if args.text else "auto"}
    llm = vllm.LLM(args.model, **OPTIONS | cache | args.options)
    if args.text:
        save_run(llm, args.text, args.save)
    for path in args.compare or ():
        compare_run(llm, path)


if __name__ == "__main__":  # vLLM spawns its engine, which imports this file again.
    main()
