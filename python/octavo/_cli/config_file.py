"""`--config`: flags in a YAML file."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from octavo._files import read_utf8


class Setting(NamedTuple):
    name: str
    value: str | list[str] | bool | None
    """As on a command line: `0123` and `1.10` stay what they are, and a mapping is JSON.

    None, for a null or an empty list, leaves the default.
    """
    place: str


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes `1e6` for text. JSON, which the same flag holds, takes it for a number."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), list("-0123456789")
)


def read_settings(path: Path) -> list[Setting]:
    try:
        loader = _Loader(read_utf8(path))
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} must have lines such as `max-model-len: 8192`")
        return [
            Setting(str(key.value), _text(loader, node), f"{path}, line {key.start_mark.line + 1}")
            for key, node in root.value
        ]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise ValueError(f"{path} cannot be read as YAML ({error})") from None


def _text(loader: _Loader, node: yaml.Node) -> str | list[str] | None:
    if node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_word(loader, item) for item in node.value] or None
    return _word(loader, node)


def _word(loader: _Loader, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_object(node, deep=True), default=str)
