"""How `--help` looks: commands grouped by task, whole sentences, and no names of Python's types."""

import re
from functools import partial
from typing import Any

from typer.core import TyperGroup

SECTIONS = {
    "Run the service": ["demo", "serve", "worker", "workers", "migrate", "doctor"],
    "Add data and models": ["datasets", "models", "sync"],
    "Train": ["train", "compare", "submit", "run", "validate", "rerun", "continue"],
    "Read the results": ["experiments", "runs", "summary", "scores", "diagnose", "curves", "logs", "outputs"],
    "Use a trained model": [
        "predict",
        "generate",
        "download",
        "publish",
        "published",
        "rollback",
        "unpublish",
    ],
    "Manage runs": ["pause", "resume", "cancel", "edit", "delete", "trash"],
    "Share it with a team": ["users", "tokens", "whoami", "audit"],
}
# Such as <list[str]>. A choice, such as <cpu|cuda>, is worth showing.
_TYPE = re.compile(r" <[^|>]*>")


class Commands(TyperGroup):
    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        _reword(self)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].short_help) for name in names])


def _reword(group: Any) -> None:
    for command in getattr(group, "commands", {}).values():
        command.short_help = re.split(r"(?<=\.)\s", command.help)[0]  # Otherwise it is cut to fit one line.
        for parameter in command.params:
            parameter.get_help_record = partial(_without_type, parameter)
        _reword(command)


def _without_type(parameter: Any, context: Any) -> tuple[str, str] | None:
    if (record := type(parameter).get_help_record(parameter, context)) is None:
        return None
    is_option = parameter.param_type_name == "option"
    return _TYPE.sub(f" {parameter.opts[0].lstrip('-').upper()}" if is_option else "", record[0]), record[1]
