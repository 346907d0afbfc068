"""Takes credentials out of what a tracked run reports, knowing them by their name or by their form."""

import os
import re
from collections.abc import Iterable

from pydantic import JsonValue

from normlab.schema.events import TrackingRequest

HIDDEN = "[hidden]"
# A shorter value, such as "true", would be found in other text by chance.
SHORTEST_KNOWN_SECRET = 8

# These are matched against a name's words, joined by underscores.
_PASSWORD_NAME = re.compile(r"(^|_)(\w*password|passwd|passphrase|pwd|(db|smtp|user|proxy)_pass)s?$")
_SECRET_NAME = re.compile(
    r"(^|_)(\w*secrets?|credentials?|creds|auth|authorization|cookies?|dsn|pat|webhook(_url)?|connection_string"
    r"|(access|account|api|auth|client|encryption|license|private|secret|signing|subscription)_?keys?(_id)?"
    r"|(anthropic|aws|azure|comet|hf|kaggle|openai|wandb)_key"
    r"|(access|api|auth|hf|hub)_?tokens?|token)(_\d+|_value|_str)?$"
)
# A tokenizer's `pad_token` is no credential.
_VOCABULARY_NAME = re.compile(
    r"(^|_)(audio|blank|bos|class|cls|delimiter|end|eod|eos|eot|image|instance|mask|oov|pad|padding|placeholder"
    r"|sep|sos|special|start|stop|unk|video)_token$"
)
_SECRET_FORM = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|gh[oprsu]|npm|gsk|r8|nlt)_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,}"
    r"|sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}|(?:glpat|pypi|xox[a-z])-[\w-]{20,}|[rs]k_(?:live|test)_\w{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.[\w-]{20,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r")"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=Basic )(?=[A-Za-z]*[0-9+/=])[A-Za-z0-9+/=]{12,}"
    r"|(?<=://)(?:[^\s/:@]*:[^\s/]+|[^\s/:@]{20,})(?=@)"
    r"|(?:(?<=[?&]sig=)|(?<=[?&]key=)|(?<=Signature=))[^\s&'\"]+"
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/api/webhooks/)[\w/-]+"
)
# As in a command line, a query, a connection string, JSON or an object's repr.
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?:--([\w-]+) +(?!-)|([\w-]+)(?:=|['"]: *|: +(?=['"]|\S{12})))""")
_ASSIGNED = re.compile(r"""(?:'[^']+'|"[^"]+"|(?!(?:None|True|False|null|true|false)\b)[^\s'"&;,)}]+)""")


class Redactor:
    def __init__(self, known: Iterable[str | None] = ()) -> None:
        """`known` secrets are hidden wherever they stand, and so are those in the environment."""
        exported = (
            value
            for name, value in os.environ.items()
            if _is_secret_name(name) and name.upper() not in ("PWD", "OLDPWD")
        )
        secrets = {each for each in (*known, *exported) if each and len(each) >= SHORTEST_KNOWN_SECRET}
        self._known = sorted(secrets, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        return _without_assigned_secrets(_SECRET_FORM.sub(HIDDEN, text))

    def value(self, value: JsonValue, name: str = "") -> JsonValue:
        """Every credential becomes the same text, so runs that differ in one remain seeds of one variant."""
        if _is_secret(name, value):
            return HIDDEN
        if isinstance(value, dict):
            return {self.text(key): self.value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            options = (each if isinstance(each, str) and each[:1] == "-" else "" for each in ["", *value])
            return [self.value(item, option) for item, option in zip(value, options, strict=False)]
        return self.text(value) if isinstance(value, str) else value

    def request(self, request: TrackingRequest) -> TrackingRequest:
        stated = request.model_dump(include={"name", "parameters", "run_name", "tags", "notes"})
        return request.model_copy(update={field: self.value(value) for field, value in stated.items()})


def _is_secret(name: str, value: JsonValue) -> bool:
    if not name or not value or isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return bool(_PASSWORD_NAME.search(_words(name)))
    return _is_secret_name(name)


def _is_secret_name(name: str) -> bool:
    words = _words(name)
    return bool(_PASSWORD_NAME.search(words) or _SECRET_NAME.search(words)) and not _VOCABULARY_NAME.search(
        words
    )


def _words(name: str) -> str:
    """`hubToken`, `HUB_TOKEN` and `--hub-token` all give `hub_token`."""
    return "_".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name[-100:])).lower()


def _without_assigned_secrets(text: str) -> str:
    kept, position = [], 0
    for name in _ASSIGNMENT.finditer(text):
        is_secret = name.start() >= position and _is_secret_name(name[1] or name[2])
        if is_secret and (value := _ASSIGNED.match(text, name.end())):
            kept.append(text[position : value.start()])
            position = value.end()
    return HIDDEN.join([*kept, text[position:]])
