"""Replies that are a thought, then text and calls, each with markers of its own."""

from collections.abc import Sequence

from octavo._reply.markers import Marker
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules
from octavo._reply.syntaxes.bases import CallSyntax, ReplySyntax
from octavo._reply.syntaxes.thoughts import ThoughtSyntax
from octavo._reply.tape import SPACE, Reading, Sink, Tape
from octavo._reply.writer import EventWriter
from octavo._text import lark
from octavo._text.markup import Splitter
from octavo._text.thoughts import Thinking


class Tagged(ReplySyntax):
    THINKS_ONLY_AT_START = True

    def __init__(self, calls: CallSyntax, thoughts: ThoughtSyntax | None) -> None:
        self._calls = calls
        self._thoughts_if_any = thoughts
        self._openers = ["\n" * count + calls.opener.word for count in range(calls.BREAKS + 1)]

    @property
    def _thoughts(self) -> ThoughtSyntax:
        assert self._thoughts_if_any is not None, "without one, thinking is always off"
        return self._thoughts_if_any

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        return self._thoughts.thinking(prompt, continued) if self._thoughts_if_any else Thinking.OFF

    def thought_marks(self) -> tuple[str, str]:
        return self._thoughts.opener.name, self._thoughts.closer.name

    def markers(self, parts: Parts) -> Sequence[Marker]:
        may_think = parts.thinking is not Thinking.OFF
        of_thoughts = [self._thoughts.opener, self._thoughts.closer] if may_think else []
        return [*of_thoughts, *(self._calls.markers if parts.functions else ())]

    def make_splitter(self, thinking: Thinking) -> Splitter:
        return self._thoughts.make_splitter(thinking)

    def calls_rule(self, rules: Rules, parts: Parts) -> str:
        return self._calls.rule(rules, parts)

    def reply_rule(self, rules: Rules, parts: Parts, *, has_content: bool) -> str:
        answer = rules.rule(self._answer_rule(rules, parts, has_content))
        if parts.thinking is Thinking.OFF:
            return answer
        return f"{self._thoughts.rule(rules, parts.thinking)} {answer}"

    def _answer_rule(self, rules: Rules, parts: Parts, has_content: bool) -> str:
        if not parts.functions:
            return "content"
        syntax, opener = self._calls, self._calls.opener
        calls = f"{opener.rule}{'' if syntax.FOLLOWS_TEXT else '?'} calls"
        if parts.must_call or has_content:
            return f"{calls} | content" if has_content else calls
        if not syntax.FOLLOWS_TEXT:
            gap = rf"\s{syntax.SEPARATOR.strip()}"
            no_call = rf"/[{gap}]*[^\{syntax.FIRST}{gap}](.|\n)*/"
            return f"{calls} | {rules.terminal(f'{no_call} & {opener.text_before()}')}"
        if opener.token is not None:
            return f"{rules.terminal(opener.text_before())} ({calls})?"
        rules.define("preamble[lazy]", f"{lark.ANY_TEXT} {opener.rule}")
        return f"preamble calls | {lark.ANY_TEXT}"

    def read(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        may_think = parts.thinking is not Thinking.OFF
        if may_think and (yield from self._thoughts.skip_opener(tape, parts.thinking)):
            yield from self._read_thought(tape, out, parts)
        if parts.functions and self._calls.FOLLOWS_TEXT:
            yield from self._read_text_and_calls(tape, out, parts, out.text)
        elif parts.functions:
            yield from self._read_calls(tape, out, parts, out.text)
        yield from tape.pour(out.text)

    def _read_thought(self, tape: Tape, out: EventWriter, parts: Parts) -> Reading[None]:
        """A call in it is only a draft, unless the thought is never closed."""
        closer = self._thoughts.closer.word
        closers = (closer, f"\n{closer}")
        # A grammar lets no reply end in its thought, and holds no draft to a schema.
        may_call = parts.functions and self._calls.FOLLOWS_TEXT and not parts.restricts_calls()
        openers = self._openers if may_call else []
        while (end := (yield from tape.pour(out.reasoning, *closers, *openers))) in openers:
            yield from tape.skip_word(end)
            if not (yield from tape.skip_spaced(self._calls.FIRST)):
                out.reasoning(tape.take())
                continue
            _, is_closed = yield from tape.text_to(closer)
            tape.rewind()
            openers = []
            if not is_closed:
                yield from self._read_text_and_calls(tape, out, parts, out.reasoning)
        yield from tape.skip_word(end)
        yield from self._thoughts.skip_breaks(tape)

    def _read_text_and_calls(
        self, tape: Tape, out: EventWriter, parts: Parts, add_text: Sink
    ) -> Reading[None]:
        while (yield from tape.pour(add_text, *self._openers)):
            yield from self._read_calls(tape, out, parts, add_text)

    def _read_calls(
        self, tape: Tape, out: EventWriter, parts: Parts, add_text: Sink
    ) -> Reading[None]:
        """Reads calls until something else comes. What does not begin a call is text."""
        syntax = self._calls
        while True:
            yield from tape.skip_any(SPACE + syntax.SEPARATOR)
            earlier = out.num_calls
            if earlier and not (yield from tape.peek()):
                tape.take()
                return
            if (yield from tape.skip_word(syntax.opener.word)) or not syntax.FOLLOWS_TEXT:
                yield from syntax.read(tape, out, parts)
            text = tape.take()
            if out.num_calls == earlier:
                add_text(text)
                return
            if out.is_in_call:
                out.end_call(is_whole=False)
                yield from self._drop_rest_of_call(tape)

    def _drop_rest_of_call(self, tape: Tape) -> Reading[None]:
        closers = [self._calls.closer.word] if self._calls.closer else []
        openers = [self._calls.opener.word] if self._calls.FOLLOWS_TEXT else []
        if (end := (yield from tape.pour(len, *closers, *openers))) in closers:
            yield from tape.skip_word(end)
            tape.take()
