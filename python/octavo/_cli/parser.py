"""A parser that reads a command line as vLLM's does."""

import argparse
import difflib
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from octavo._cli.config_file import Setting, read_settings
from octavo._cli.dotted import with_key
from octavo._cli.flags import json_object
from octavo._vllm.rules import RULES, SUPPORTED, Rule
from octavo._vllm.table import OTHER_NAMES

_FLAG = re.compile(
    r"(-O(?=\d)|--?[A-Za-z][\w-]*)((?:\.[^.=\s]+)*)(?:(?:=|(?<=-O)(?=\d))(.*))?", re.S
)
_OPPOSITES = {"--no-": "--", "--enable-": "--disable-", "--disable-": "--enable-"}
_SWITCH_VALUES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)


class _Flag(NamedTuple):
    name: str
    """The one that the parser or vLLM's table knows it by, if either does."""
    is_on: bool
    keys: tuple[str, ...]
    value: str | None
    """What followed `=`."""


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Beside its own flags, it takes:

    - underscores for dashes, vLLM's short names, and `--no-x` or `--disable-x` for any switch;
    - `--flag.key value` for one key of a JSON object;
    - `--config FILE`, whose flags yield to the command line's, and `--model` for MODEL;
    - each of vLLM's other flags, which it passes over with a line in the log, or refuses.
    """

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        dotted: list[_Flag] = []
        own = self._sifted(self._with_config(words[:end]), dotted)
        if end < len(words) or self._subparsers:
            parsed, unknown = self.parse_known_args([*own, *words[end:]], namespace)
        else:  # Flags may then come between positional arguments.
            parsed, unknown = self.parse_known_intermixed_args(own, namespace)
        if unknown:
            self._refuse_extra(unknown)
        for flag in dotted:
            field = self._option_string_actions[flag.name].dest
            setattr(parsed, field, with_key(getattr(parsed, field), flag.keys, flag.value or ""))
        return parsed

    def words_for(self, setting: Setting) -> list[str]:
        """The part of a command line that says the same."""
        word, value = f"--{setting.name}", setting.value
        flag = self._read(word)
        if flag is None or not self._knows(flag.name):
            self.error(f"{setting.place}: {self._unknown(word)}")
        if value is None and flag.name == "--api-key":  # An unset variable must not open a server.
            self.error(f"{setting.place}: api-key is empty; give a key, or leave the line out")
        if value is None:
            return []
        if not self._is_switch(flag.name):
            if isinstance(value, bool):
                self.error(f"{setting.place}: {setting.name} needs a value, and is no switch")
            if isinstance(value, list) and any(map(self._read, value)):
                self.error(f"{setting.place}: an item of {setting.name} looks like a flag")
            return [word, *value] if isinstance(value, list) else [f"{word}={value}"]
        is_true = _SWITCH_VALUES.get(str(value).lower())
        if is_true is None:
            self.error(f"{setting.place}: {setting.name} must be true or false, not {value!r}")
        return [flag.name if is_true == flag.is_on else f"--no-{flag.name[2:]}"]

    def _refuse_extra(self, words: list[str]) -> NoReturn:
        for first, *value in (word.split() for word in words if word.strip()):
            if value and (flag := self._read(first)) and self._knows(flag.name):
                self.error(f"{flag.name} and what follows it came as one word; pass them as two")
        self.error(f"unrecognized arguments: {' '.join(words)}")

    def _with_config(self, words: list[str]) -> list[str]:
        path, words = self._take("--config", words)
        if path is None:
            return words
        try:
            settings = read_settings(Path(path).expanduser())
        except ValueError as error:
            self.error(f"--config: {error}")
        given = {(flag.name, flag.keys) for flag in map(self._read, words) if flag}
        seen = set()
        for setting in settings:
            if not (more := self.words_for(setting)):
                continue
            name, _, keys, _ = self._read(more[0]) or _Flag("", True, (), None)
            if (name, keys) in seen:
                self.error(f"{setting.place}: {setting.name} is set twice; keep one")
            seen.add((name, keys))
            if name == "--config":
                self.error(f"{setting.place}: a config file cannot name another")
            if name == "--model" and (model := self._model_argument()):
                model.nargs, model.required, model.default = "?", False, str(setting.value)
            elif not given & {(name, keys), (name, ())}:
                words += more
        return words

    def _sifted(self, words: list[str], dotted: list[_Flag]) -> list[str]:
        """What argparse can read. Flags with keys go into `dotted`, and vLLM's are judged."""
        model, words = self._take("--model", words) if self._model_argument() else (None, words)
        own, queue = [] if model is None else [model], deque(words)
        while queue:
            word = queue.popleft()
            if (flag := self._read(word)) is None:
                own.append(word)
            elif flag.name in self._option_string_actions and flag.keys:
                if self._option_string_actions[flag.name].type is not json_object:
                    self.error(f"{flag.name} is no JSON object, so it takes no keys after a dot")
                dotted.append(flag._replace(value=self._value(flag, queue)))
            elif flag.name in self._option_string_actions:
                if self._option_string_actions[flag.name].nargs in (None, "+"):
                    self._require_value(flag, queue)
                own = self._with_own(own, flag)
            elif rule := RULES.get(flag.name[2:]):
                self._judge(rule, flag, queue)
            elif " " in word or self._subparsers:  # A prompt, or a subcommand's flag.
                own.append(word)
            else:
                self.error(self._unknown(word))
        return own

    def _with_own(self, own: list[str], flag: _Flag) -> list[str]:
        name = flag.name if flag.is_on else f"--no-{flag.name[2:]}"
        if name not in self._option_string_actions:  # This switch is off unless it is named.
            return [word for word in own if word != flag.name]
        return [*own, name if flag.value is None else f"{name}={flag.value}"]

    def _judge(self, rule: Rule, flag: _Flag, queue: deque[str]) -> None:
        value = flag.is_on if rule.takes == "nothing" else self._value(flag, queue)
        if rule.takes == "nothing" and (flag.value is not None or flag.keys):
            self.error(f"{flag.name} takes no value")
        while rule.takes == "several" and queue and not self._read(queue[0]):
            queue.popleft()
        if rule.refuses(value):
            self.error(rule.refusal(flag.name))
        if start_log := self.get_default("start_log"):  # A command with a log of its own.
            start_log()
        rule.announce(flag.name if flag.is_on else f"--no-{rule.name}")

    def _value(self, flag: _Flag, queue: deque[str]) -> str:
        self._require_value(flag, queue)
        return queue.popleft() if flag.value is None else flag.value

    def _require_value(self, flag: _Flag, queue: deque[str]) -> None:
        if flag.value is None and (not queue or self._read(queue[0])):
            name = ".".join([flag.name, *flag.keys])
            self.error(f"{name} needs a value; one that begins with a dash goes after {name}=")

    def _take(self, name: str, words: Iterable[str]) -> tuple[str | None, list[str]]:
        """The value of a flag that argparse does not read, and the other words."""
        values, others, queue = [], [], deque(words)
        while queue:
            word = queue.popleft()
            if (flag := self._read(word)) and flag.name == name and not flag.keys:
                values.append(self._value(flag, queue))
            else:
                others.append(word)
        if len(values) > 1:
            self.error(f"{name} is given twice; keep one")
        return next(iter(values), None), others

    def _read(self, word: str) -> _Flag | None:
        """None unless the word looks like a flag."""
        if not (match := _FLAG.fullmatch(word)):
            return None
        name, keys, value = match[1], tuple(match[2].split(".")[1:]), match[3]
        if " " in word and name[1] != "-" and not keys and not value.startswith("{"):
            return None  # A prompt, such as "-O3 is a flag that".
        if name not in self._option_string_actions:
            name = name.replace("_", "-")
        if name not in self._option_string_actions:
            name = OTHER_NAMES.get(name, name)
        if name.startswith("--no-") or not self._knows(name):
            for opposite in _opposites(name):
                if self._knows(opposite) and self._is_switch(opposite):
                    return _Flag(opposite, False, keys, value)
        return _Flag(name, True, keys, value)

    def _knows(self, name: str) -> bool:
        is_taken_apart = name == "--config" or (name == "--model" and self._model_argument())
        return name in self._option_string_actions or name[2:] in RULES or bool(is_taken_apart)

    def _is_switch(self, name: str) -> bool:
        if action := self._option_string_actions.get(name):
            return action.nargs == 0
        return name[2:] in RULES and RULES[name[2:]].takes == "nothing"

    def _model_argument(self) -> argparse.Action | None:
        positional = (action for action in self._actions if not action.option_strings)
        return next((action for action in positional if action.dest == "model"), None)

    def _unknown(self, word: str) -> str:
        """Never shows the value, which may be a key."""
        name = re.split("[=.]", word)[0]
        flag = self._read(word)
        if flag and flag.name[2:] in SUPPORTED:
            return f"{name} is not a flag of this command, but `octavo serve` takes it"
        names = [*self._option_string_actions, *(f"--{each}" for each in RULES)]
        dashed = "--" + name.lstrip("-").replace("_", "-")
        similar = difflib.get_close_matches(dashed, names, n=1, cutoff=0.75)
        return f"there is no flag {name}" + (f" (did you mean {similar[0]}?)" if similar else "")


def _opposites(name: str) -> Iterator[str]:
    for prefix, opposite in _OPPOSITES.items():
        if name.startswith(prefix):
            yield opposite + name.removeprefix(prefix)
