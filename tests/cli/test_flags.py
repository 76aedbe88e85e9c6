"""Every flag of every command, typed in a hurry. The flags are only read, and no command is run."""

from pathlib import Path

import click
import pytest

from pbtwist.cli import main
from pbtwist.cli.parameters import FormType

TOP = main.make_context("pbtwist", ["check"])
COMMANDS = {name: main.get_command(TOP, name) for name in main.list_commands(TOP)}


def read(name, *words):
    """Required parameters that the words lack are of no interest here."""
    command = COMMANDS[name]
    return command.make_context(name, list(words), parent=TOP, resilient_parsing=True).params


def flags():
    return [(name, each) for name, command in COMMANDS.items() for each in command.params if each.opts[0][0] == "-"]


def spellings(option):
    """Return some ways to give the option one and the same value, which is not its default."""
    if option.is_flag:
        return [[]]
    if isinstance(option.type, click.Choice):
        last = list(option.type.choices)[-1]
        return [[last], [last.upper()], [f" {last.title()}"]]
    if isinstance(option.type, click.Path):
        path = Path(__file__).parent if not option.type.file_okay else Path(__file__)
        return [[str(path)], ["~/" + "../" * len(Path.home().parts) + str(path)]]
    by_type = {
        "number": ["1200", "1,200", " 1200 ", "1200.0"],
        "length": ["90", "90s", "1.5m", "1 min 30 sec", "1M30S"],
        "sender_name": ["2001:db8::1", "[2001:DB8:0::1] "],
        "address": ["localhost:9", "9", ":9", " localhost:9"],
    }
    return [[each] for each in by_type.get(option.type.name, ["x"])]


def test_each_flag_and_its_value_mean_the_same_however_they_are_spelt():
    assert len(flags()) > 100
    for name, option in flags():
        flag = max(option.opts, key=len)
        first, *others = spellings(option)

        def meaning(*words, name=name, option=option):
            value = read(name, *words)[option.name]
            values = value if isinstance(value, tuple) else [value]
            return [each.resolve() if isinstance(each, Path) else each for each in values if each is not None]

        meant = meaning(flag, *first)
        assert meant != meaning() or option.secondary_opts, (name, flag)
        assert meaning(flag.upper(), *first) == meaning("--" + flag[2:].replace("-", "_"), *first) == meant, (
            name,
            flag,
        )
        assert all(meaning(flag, *words) == meant for words in others), (name, flag)


def test_each_flag_that_takes_a_number_or_a_choice_names_its_valid_forms():
    checked = 0
    for _, option in flags():
        assert not isinstance(option.type, click.types.FloatParamType), "a length of time should be `seconds`"
        if isinstance(option.type, FormType | click.Choice) and option.type.name != "address":
            for junk in ("lots", "", "-1", "nan", "1e999"):
                with pytest.raises(click.BadParameter, match=r"and should be (an? |\d)|is not one of '"):
                    option.type.convert(junk, option, TOP)
            checked += 1
    assert checked > 20


def test_words_after_a_list_a_reason_and_a_command_in_any_case():
    assert read("query", "ports", "--SELECT", "a", "b")["select"] == ("a", "b")
    assert read("rejects", "--reason", "Unknown-Type")["reason"] == "unknown_type"
    assert read("send", "--to", "udp://9")["to"] == "udp://localhost:9"
    assert main.get_command(TOP, "Query") is COMMANDS["query"]
    with pytest.raises(click.UsageError, match="no command 'table'; try tables"):
        main.get_command(TOP, "table")


@pytest.mark.parametrize("command", ["rejects", "tail"])
def test_any_sender_that_the_collector_lists_can_be_named(command):
    """The page offers `pbtwist rejects --sender kafka:junos --retry` for records that came without a sender."""
    for typed, known in [("kafka:junos", "kafka:junos"), (" r1.ams ", "r1.ams"), ("::ffff:192.0.2.1", "192.0.2.1")]:
        assert read(command, "--sender", typed)["sender"] == known
