"""Chat templates, rendered in a sandbox with the names that transformers gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from octavo import _checks
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles

Message = Mapping[str, Any]


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None
    """Jinja source to use in place of the model's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A file's name is a valid template too, and would silently become the whole prompt.
        if self.template is not None and not re.search("{[{%]", str(self.template)):
            _checks.reject("chat_template", "Jinja source (read a file first)", self.template)
        if not isinstance(self.variables, Mapping):
            _checks.reject("chat_template_kwargs", "a dict", self.variables)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` holds templates by name: `default`, and perhaps `tool_use`."""
        self._sources = sources
        self._special_tokens = special_tokens
        # A template's name is its source, so that jinja2 keeps the recent ones compiled.
        self._environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            loader=jinja2.FunctionLoader(lambda source: source),
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals.update(raise_exception=_raise, strftime_now=_strftime_now)

    @classmethod
    def find(
        cls, files: ModelFiles, config: Fields, special_tokens: Mapping[str, str]
    ) -> "ChatTemplate":
        """chat_template.jinja wins over `config`, which is tokenizer_config.json."""
        paths = {
            "default": files.find("chat_template.jinja"),
            "tool_use": files.find("additional_chat_templates/tool_use.jinja"),
        }
        sources = {name: path.read_text("utf-8-sig") for name, path in paths.items() if path}
        return cls(_listed_templates(config) | sources, special_tokens)

    @classmethod
    def check(cls, source: str) -> None:
        """Raises ValueError if `source` is not a template."""
        ChatOptions(template=source)
        try:
            cls({}, {})._environment.get_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template, line {error.lineno}: {error.message}") from None

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        if options.continue_final_message and options.add_generation_prompt:
            raise ValueError("continue_final_message needs add_generation_prompt=False")
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError("a conversation must be a list of one or more messages")
        plain = [_plain_message(message, index) for index, message in enumerate(messages)]
        if not options.continue_final_message:
            return self._render(plain, options)

        mark = "\ue000continue\ue000"
        plain[-1]["content"] += mark
        text, found, _ = self._render(plain, options).rpartition(mark)
        if not found:
            raise ValueError("the chat template drops the final message, so it cannot be continued")
        return text

    def _render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        name = "tool_use" if options.tools and "tool_use" in self._sources else "default"
        source = options.template or self._sources.get(name)
        if source is None:
            raise ValueError("the model has no chat template; pass chat_template, or use generate")
        if options.tools and "tools" not in source:
            raise ValueError(
                "the chat template has no place for tools; leave them out, or pass chat_template"
            )
        variables = {
            **self._special_tokens,
            "tools": options.tools,
            "documents": None,
            "add_generation_prompt": options.add_generation_prompt,
            **options.variables,
            "messages": messages,
        }
        try:
            return self._environment.get_template(source).render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template failed: {' '.join(str(error).split())}") from None


def _listed_templates(config: Fields) -> dict[str, str]:
    match config.get("chat_template", []):
        case str(source):
            return {"default": source}
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            named = [Fields(entry, f"{config.source}: chat_template") for entry in entries]
            return {entry.text("name"): entry.text("template") for entry in named}
    config.reject("chat_template", "a string or a list of named templates")


def _plain_message(message: Message, index: int) -> dict[str, Any]:
    """A copy whose content is one string, which is all that text models' templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'message {index} must be like {{"role": "user", "content": "..."}}')
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # It only called tools.
        content = ""
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, index) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"message {index} needs content: a string or a list of text parts")
    # Clients send unset fields as null, and templates ask only whether a field is there.
    plain = {key: value for key, value in message.items() if value is not None}
    if calls := plain.pop("tool_calls", None):
        listed = calls if isinstance(calls, list | tuple) else [None]
        plain["tool_calls"] = [_plain_call(call, index) for call in listed]
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])  # As templates name it.
    return plain | {"content": content}


def _plain_call(call: Any, index: int) -> dict[str, Any]:
    """The protocol carries arguments as JSON text, and templates expect them parsed."""
    match call:
        case {"function": {"name": str(), "arguments": str(text)} as function}:
            try:
                arguments = json.loads(text or "{}")
            except (ValueError, RecursionError):
                raise ValueError(
                    f"message {index} has a tool call whose arguments are not valid JSON"
                ) from None
            return {**call, "function": {**function, "arguments": arguments}}
        case {"function": {"name": str()}} | {"name": str()}:
            return dict(call)
    form = '{"function": {"name": "...", "arguments": "{...}"}}'
    raise ValueError(f"message {index}: tool_calls must be a list, each like {form}")


def _part_text(part: object, index: int) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise ValueError(f"message {index} has a part of type {kind!r}; only text is supported")
    raise ValueError(f'message {index} has a part that is not {{"type": "text", "text": "..."}}')


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it as an instance attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)
