"""What a program may import besides the public modules: all that the docs show, and the answers' classes."""

import inspect
import pkgutil
import re
import sys
from typing import get_args, get_type_hints

from pydantic import BaseModel

from normlab import Client
from tests.release.names import call_names, member_names

IMPORT = re.compile(r"^from (normlab[\w.]*) import (.+)$", re.MULTILINE)
DOTTED_NAME = re.compile(r"(?<![\w/.-])(normlab\w*(?:\.\w+)+)[`(]")


def importable_names(root):
    """Each dotted name that the project in `root` shows to users, with what it offers."""
    return {path: sorted(offers_of(path)) for path in sorted({*_documented(root), *_answer_classes()})}


def offers_of(path):
    """Its parameters, methods and fields. Raises where the name cannot be imported."""
    value = pkgutil.resolve_name(path)
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return {*(f".{field}" for field in value.model_fields), *member_names("", value)}
    return {*call_names("", value), *member_names("", value)} - {""}


def _documented(root):
    for file in [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/**/*.py")]:
        text = file.read_text()
        paths = [f"{module}.{name}" for module, names in IMPORT.findall(text) for name in names.split(", ")]
        yield from filter(_is_an_object, paths + DOTTED_NAME.findall(text))


def _is_an_object(path):
    """The docs also name files, and internal modules for people who change them."""
    try:
        return not inspect.ismodule(pkgutil.resolve_name(path))
    except (ImportError, AttributeError):
        return False


def _answer_classes():
    """Where each is defined, and where its package offers it."""
    methods = [each for name, each in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"]
    waiting, seen = [get_type_hints(method).get("return") for method in methods], set()
    while waiting:
        annotation = waiting.pop()
        waiting += get_args(annotation)
        if inspect.isclass(annotation) and issubclass(annotation, BaseModel) and annotation not in seen:
            seen.add(annotation)
            waiting += [field.annotation for field in annotation.model_fields.values()]
    for answer in seen:
        for module in (answer.__module__, answer.__module__.rpartition(".")[0]):
            if vars(sys.modules[module]).get(answer.__name__) is answer:
                yield f"{module}.{answer.__name__}"
