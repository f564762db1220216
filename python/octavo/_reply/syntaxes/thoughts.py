"""The markers around the thought that a reply may begin with."""

from collections.abc import Mapping
from typing import ClassVar

from octavo._reply.markers import Marker, required
from octavo._reply.rules import Rules
from octavo._reply.tape import Reading, Tape
from octavo._text import lark
from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking, ThoughtSplitter


class ThoughtSyntax:
    TAGS: ClassVar[tuple[str, str]] = (THINK_OPENER, THINK_CLOSER)
    LABEL: ClassVar[str] = ""
    """A word that follows the opener, and is no part of the thought."""
    BREAKS: ClassVar[int] = 0
    """The line breaks after the closer."""
    IS_PADDED: ClassVar[bool] = False
    """Whether those may be left out, and may come before the opener too."""
    AT_FIRST: ClassVar[Thinking] = Thinking.MAY_BEGIN
    """After a prompt that ends in neither marker."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the tokenizer's markers. Raises `MissingTokens`."""
        self.opener, self.closer = required(tokens, *self.TAGS)

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """A template may open the thought itself, or write an empty one to switch thinking off."""
        opener, closer = self.TAGS
        if continued is not None:
            # No other markers are tokens where a message holds them.
            is_open = opener == THINK_OPENER and continued.rfind(opener) > continued.rfind(closer)
            return Thinking.HAS_BEGUN if is_open else Thinking.OFF
        if prompt.rstrip().endswith(opener + self.LABEL):
            return Thinking.HAS_BEGUN
        return Thinking.OFF if prompt.rstrip().endswith(closer) else self.AT_FIRST

    def make_splitter(self, thinking: Thinking) -> ThoughtSplitter:
        return ThoughtSplitter(thinking, self.opener.word, self.closer.word, self.BREAKS)

    def skip_opener(self, tape: Tape, thinking: Thinking) -> Reading[bool]:
        """Returns whether a thought comes next."""
        if thinking is Thinking.HAS_BEGUN or not (yield from tape.skip_spaced(self.opener.word)):
            return thinking is not Thinking.MAY_BEGIN
        yield from tape.skip_word(self.LABEL)
        yield from tape.skip_word("\n")
        tape.take()
        return True

    def skip_breaks(self, tape: Tape) -> Reading[None]:
        for _ in range(self.BREAKS):
            yield from tape.skip_word("\n")
        tape.take()

    def rule(self, rules: Rules, thinking: Thinking) -> str:
        breaks = lark.literal("\n" * self.BREAKS) + "?" * self.IS_PADDED if self.BREAKS else ""
        opener = f"{breaks * self.IS_PADDED} {self.opener.rule}"
        rest = f"{rules.terminal(self.closer.text_before())} {self.closer.rule} {breaks}"
        if thinking is Thinking.MAY_BEGIN:
            return f"({opener} {rest})?"
        return f"({opener})? {rest}" if thinking is Thinking.MUST_BEGIN else rest


class Qwen3Thoughts(ThoughtSyntax):
    BREAKS = 2

    def __init__(self, tokens: Mapping[str, int]) -> None:
        required(tokens, *self.TAGS)
        self.opener, self.closer = (Marker(tag, tokens, may_be_spelt=True) for tag in self.TAGS)


class DeepSeekThoughts(ThoughtSyntax):
    BREAKS = 2
    AT_FIRST = Thinking.MUST_BEGIN


class GlmThoughts(ThoughtSyntax):
    """GLM-4.5 writes the line breaks, and GLM-4.7 does not."""

    BREAKS = 1
    IS_PADDED = True


class GemmaThoughts(ThoughtSyntax):
    TAGS = ("<|channel>", "<channel|>")
    LABEL = "thought"


class MistralThoughts(ThoughtSyntax):
    TAGS = ("[THINK]", "[/THINK]")
