"""The table of flags, against the parser of the pinned vLLM."""

import argparse

import pytest
import vllm

from octavo._vllm import table
from octavo._vllm.rules import RULES, SUPPORTED


@pytest.fixture(scope="module")
def actions():
    """By each flag's first name."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    flags = (each for each in parser._actions if each.option_strings and each.dest != "help")
    return {action.option_strings[0].removeprefix("--"): action for action in flags}


def test_the_table_has_every_flag_and_no_other(actions):
    assert vllm.__version__.startswith(table.VERSION)
    renamed = {name[2:] for name in table.OTHER_NAMES if name[2:] in actions}
    assert actions.keys() == SUPPORTED | RULES.keys() | renamed


def test_the_table_has_every_other_name(actions):
    for name, action in actions.items():
        opposites = getattr(action, "negative_option_strings", ())
        for other in action.option_strings[1:]:
            if other not in opposites and not other.startswith("--no-"):
                assert table.OTHER_NAMES[other] == f"--{name}"


def test_each_rule_takes_as_many_values_as_its_flag(actions):
    counts = {0: "nothing", None: "one", argparse.OPTIONAL: "one", argparse.ONE_OR_MORE: "several"}
    assert {name: rule.takes for name, rule in RULES.items()} == {
        name: counts[actions[name].nargs] for name in RULES
    }
