"""Fields that clients are known to send, and that a route may lack."""

WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
        *("parallel_tool_calls", "stream_options", "verbosity", "session_id", "client_metadata"),
        *("max_tool_calls", "inference_geo", "speed"),
        *("reasoning.summary", "reasoning.generate_summary", "text.verbosity", "thinking.display"),
    }
)
"""They never change an answer here."""

_WHEN_SET = (
    *("audio", "web_search_options", "conversation", "container", "moderation"),
    *("chat_template", "prompt_embeds", "logprob_token_ids", "repetition_detection"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("guided_whitespace_pattern", "grammar", "json_schema", "regex", "ebnf"),
    *("max_new_tokens", "n_predict", "repeat_penalty", "mirostat", "lora_path"),
    *("previous_input_messages", "enable_thinking", "output_config.task_budget"),
)

SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_WHEN_SET, ()),
    "n": (1,),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "echo": (False,),
    "bad_words": ([],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "top_a": (0,),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "watermarking": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "spaces_between_special_tokens": (True,),
    "include_reasoning": (True,),
    "documents": ([],),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
    "background": (False,),
    "truncation": ("disabled",),
    "mcp_servers": ([],),
    # The last is Claude Code's, and asks that nothing be removed.
    "context_management": (
        [],
        {},
        {"edits": []},
        {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ),
    # vllm-router adds these to every request.
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}
"""They would change the answer, except with these values."""
