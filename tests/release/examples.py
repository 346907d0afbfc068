"""The examples that a release documents, recorded so that the next version can run them."""

import re
from pathlib import Path

import yaml

RECORDED = Path(__file__).with_name("examples.yaml")
CODE_BLOCK = re.compile(r"^```(python|sh|console|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SUFFIXES = {"python": "py", "sh": "sh", "console": "sh", "yaml": "yaml"}


def documented_examples(root):
    """Each example's text by a file name, such as `tracking-2.sh` for the second block of that page."""
    examples = {}
    for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]:
        for number, (language, text) in enumerate(CODE_BLOCK.findall(page.read_text()), 1):
            if language == "console":
                text = "".join(re.findall(r"^\$ (.*\n)", text, re.MULTILINE))
            examples[f"{page.stem}-{number}.{SUFFIXES[language]}"] = text
    for path in sorted([*root.glob("examples/**/*.py"), *root.glob("examples/**/*.yaml")]):
        examples[path.relative_to(root).as_posix()] = path.read_text()
    return examples


def record_examples(root):
    with RECORDED.open("w") as file:
        file.write("# The last release's examples, written by record.py. Do not edit them.\n")
        yaml.safe_dump(
            documented_examples(root), file, default_style="|", allow_unicode=True, sort_keys=False
        )


def recorded_examples():
    return yaml.safe_load(RECORDED.read_text())
