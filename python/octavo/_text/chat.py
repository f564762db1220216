"""Chat templates: from a conversation to the text of its prompt, with no message left out."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from octavo import _checks
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.files import ModelFiles
from octavo._checks import BadInput
from octavo._files import read_utf8
from octavo._text import probing, turns
from octavo._text.habits import Habits
from octavo._text.messages import Message, plain_messages
from octavo._text.quoting import Quoter, loose_openers, unquote
from octavo._text.sandbox import compile_template

_log = logging.getLogger("octavo")

_TEMPLATES_KEPT = 16
_END_MARK = "\ue000continue\ue000"


@dataclass(frozen=True)
class ChatOptions:
    template: str | None = None
    """Jinja source to use in place of the model's."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    special_tokens_in_messages: bool = False
    """Whether a special token's name in a message is that token, and not text."""
    how_to_replace: str = "pass chat_template"
    """How the caller gives another template, for errors to say."""

    def __post_init__(self) -> None:
        # A file's name is a valid template too, and would silently become the whole prompt.
        if self.template is not None and not re.search("{[{%]", str(self.template)):
            _checks.reject("chat_template", "Jinja source (read a file first)", self.template)
        if not isinstance(self.variables, Mapping):
            _checks.reject("chat_template_kwargs", "a dict", self.variables)
        _checks.flag("special_tokens_in_messages", self.special_tokens_in_messages)


def check_template(source: str, origin: str) -> None:
    """Raises ValueError, which names `origin`, if `source` is not a template."""
    if not re.search("{[{%]", source):
        raise ValueError(f"{origin} holds no Jinja tag; give a chat template, in UTF-8")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{origin}, line {error.lineno}: {error.message}") from None


class ChatTemplate:
    def __init__(
        self, files: ModelFiles, config: Fields, named_tokens: Mapping[str, str], quoter: Quoter
    ) -> None:
        """chat_template.jinja wins over `config`, which is tokenizer_config.json."""
        paths = {
            "default": files.find("chat_template.jinja"),
            "tool_use": files.find("additional_chat_templates/tool_use.jinja"),
        }
        own_files = {name: read_utf8(path) for name, path in paths.items() if path}
        self._sources = _listed_templates(config) | own_files
        self._named_tokens = named_tokens
        self._quoter = quoter
        self._compiled = functools.lru_cache(_TEMPLATES_KEPT)(
            functools.partial(_Compiled, named_tokens=named_tokens)
        )

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The prompt, in which the special tokens that the caller's texts name are quoted."""
        if options.continue_final_message and options.add_generation_prompt:
            raise BadInput("continue_final_message needs add_generation_prompt=False")
        plain = plain_messages(messages)
        template = self._compiled(self._source(options))
        if options.continue_final_message:
            plain[-1] = {**plain[-1], "content": f"{plain[-1]['content']}{_END_MARK} "}

        variables = {"tools": template.habits.fit_tools(options.tools), **options.variables}
        ending = {"add_generation_prompt": options.add_generation_prompt}
        habits = template.habits_for(plain, ending | variables)
        fitted = habits.fit(plain)
        if not options.special_tokens_in_messages:
            fitted, variables = self._quoted(template, fitted, variables)
        variables = ending | variables
        text = template.render(fitted, variables)
        if options.continue_final_message:
            text = _up_to_mark(text)
        if lost := template.lost_messages(plain, habits, variables):
            raise BadInput(
                f"the chat template would leave message {lost[0]}, with the role "
                f"{plain[lost[0]]['role'][:100]!r}, out of the prompt; change its role or its "
                f"place, or {options.how_to_replace}"
            )
        return self._quoter.without_idle_marks(text)

    @property
    def default_source(self) -> str | None:
        return self._sources.get("default")

    def all_source(self, replacement: str | None) -> str:
        """The Jinja of every template that may be used, for telling which syntax it teaches."""
        return replacement or "\n".join(self._sources.values())

    def sample_call(self, replacement: str | None) -> str:
        """A prompt in which the assistant calls `f` with an argument `a`, if there can be one."""
        try:
            options = ChatOptions(replacement, add_generation_prompt=False, tools=probing.TOOLS)
            return self.render(probing.one_call(), options)
        except BadInput:
            return ""

    def _source(self, options: ChatOptions) -> str:
        name = "tool_use" if options.tools and "tool_use" in self._sources else "default"
        source = options.template or self._sources.get(name)
        if source is None:
            raise BadInput(f"the model has no chat template; {options.how_to_replace}")
        if options.tools and "tools" not in source:
            way_out = f"leave them out, or {options.how_to_replace}"
            raise BadInput(f"the chat template has no place for tools; {way_out}")
        return source

    def _quoted(
        self, template: "_Compiled", messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        """A thought's tags stay tokens where the model or its operator speaks."""
        quote = functools.partial(self._quoter.quote, openers=template.loose_openers)
        try:
            return [quote(m, m["role"] in ("assistant", "system")) for m in messages], {
                name: value if name in self._named_tokens else quote(value, name != "tools")
                for name, value in variables.items()
            }
        except RecursionError:
            raise BadInput("the conversation is nested too deeply") from None


class _Compiled:
    """One template, and what has been learnt of it."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        try:
            self._template = compile_template(source)
        except Exception as error:  # Python's compiler has limits of its own.
            raise _failure(error) from None
        self._defaults = {**named_tokens, "documents": None}
        trial = {"tools": probing.TOOLS, "add_generation_prompt": False}
        render = functools.partial(self.render, variables=trial)
        bare = functools.partial(self.render, variables=trial | {"tools": probing.BARE_TOOLS})
        self.habits = replace(
            probing.learn_habits(source, render),
            needs_whole_tools=probing.needs_whole_tools(render, bare),
        )
        self.loose_openers = loose_openers(source)
        self._picks_messages = probing.shows_no_message(render)
        if self._picks_messages:
            _log.warning(
                "the chat template hides even a lone user message, so only roles are checked"
            )

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _failure(error) from None

    def habits_for(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Habits:
        """Some templates show a later system message in some conversations. There it stays one."""
        if self.habits.later_systems != "shown" and turns.has_later_system(messages):
            as_given = replace(self.habits, later_systems="shown")
            if self.lost_messages(messages, as_given, variables) == []:
                return as_given
        return self.habits

    def lost_messages(
        self, messages: Sequence[Message], habits: Habits, variables: Mapping[str, Any]
    ) -> list[int] | None:
        render = functools.partial(self.render, variables=variables)
        find = probing.lost_to_their_roles if self._picks_messages else probing.lost_messages
        return find(messages, habits, render)


def _failure(error: Exception) -> BadInput:
    return BadInput(f"the chat template failed: {' '.join(unquote(str(error)).split())}")


def _up_to_mark(text: str) -> str:
    """A template that trimmed the space after the mark would have trimmed the message's own."""
    before, found, after = text.rpartition(_END_MARK)
    if not found:
        raise BadInput("the chat template drops the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _listed_templates(config: Fields) -> dict[str, str]:
    match config.get("chat_template", []):
        case str(source):
            return {"default": source}
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            named = [Fields(entry, f"{config.source}: chat_template") for entry in entries]
            return {entry.text("name"): entry.text("template") for entry in named}
    config.reject("chat_template", "a string or a list of named templates")
