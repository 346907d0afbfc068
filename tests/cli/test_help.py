import re

import typer

from normlab.cli import app
from normlab.cli.help import SECTIONS


def commands(group, words=()):
    for name, command in getattr(group, "commands", {}).items():
        yield (*words, name), command
        yield from commands(command, (*words, name))


def test_every_command_is_in_one_section():
    listed = [name for names in SECTIONS.values() for name in names]

    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


def test_help_has_whole_sentences_and_no_python_types(normlab):
    for words, command in commands(typer.main.get_command(app)):
        listing = " ".join(normlab(*words[:-1], "--help").out.split())

        assert f"{words[-1]} {command.help.split('. ')[0]}" in listing
        assert not re.search(r"<(list|str|int|float|path)\b", normlab(*words, "--help").out), words
