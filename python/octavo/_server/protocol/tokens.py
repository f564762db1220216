"""/tokenize and /detokenize."""

from octavo import _checks
from octavo._model import Model
from octavo._server.protocol.bodies import Body, Effort, Messages
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Conversation, Json
from octavo._server.protocol.prompter import Prompter


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    tools: list[Json] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(model: Model, prompter: Prompter, body: TokenizeBody) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give either prompt or messages", "prompt")
    if body.prompt is None:
        conversation = Conversation(
            messages=body.messages or (),
            tools=body.tools,
            variables=body.chat_template_kwargs,
            reasoning_effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        tokens = prompter.conversation(conversation, bool(body.add_special_tokens)).token_ids
    else:
        tokens = prompter.prompts([body.prompt], body.add_special_tokens is not False)[0].token_ids
    pieces = model.require_tokenizer("/tokenize").pieces(skip_special_tokens=False)
    return {
        "count": len(tokens),
        "max_model_len": model.max_model_len,
        "tokens": tokens,
        "token_strs": [pieces.text([t]) for t in tokens] if body.return_token_strs else None,
    }


def detokenize(model: Model, body: DetokenizeBody) -> Json:
    _checks.in_vocabulary("tokens", body.tokens, model.vocab_size)
    tokenizer = model.require_tokenizer("/detokenize")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}
