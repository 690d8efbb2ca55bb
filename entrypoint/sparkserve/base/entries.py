"""`NAME=value` pairs that remember where they came from, and which of them are secret."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from sparkserve.base.findings import nearest

REDACTED = "<redacted>"
INHERITED = "the environment"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_ID)?$", re.IGNORECASE
)
_SECRET_WORD = re.compile(
    r"(?i)(TOKEN|APIKEYS?|SECRETS?|PASS(WORD|WD|PHRASE)S?|CREDENTIALS?|CONNECTION_STRING|COOKIE"
    r"|(^|_)(KEYS?|PASS|AUTH|PW)|_PWD|_PAT)\d*(_|$)|KEY\d*$"
)
_PLACE = re.compile(r"(?i)_(PATH|FILE|DIR|SOCK)$")
# All of a URL before its last @. A token may stand as the user, and a password may hold @ or /.
_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
_HUB_TOKEN = re.compile(
    r"(hf_[A-Za-z0-9]{20,}|(?<![\w/.-])hf_(?!overrides|transfer|config|models)[A-Za-z0-9]{6,}(?![\w/]))"
)
# The value of a flag such as --api-key, of a secret in a line, a query or a header, or of a key in JSON.
_ASSIGNED = re.compile(
    r"""(?:-(?:api|hf)[-_]?(?:k|t)\w{0,4}[= ]+|(?:API_?KEYS?|TOKEN|SECRET|PASSWORD)=(?!<)"""
    r"""|(?i:api[-_]?key|password|secret|(?:^|[?&;,\s_])token|[?&](?:key|sig|signature))=(?!<)"""
    r"""|(?i:authorization[=:] ?(?:basic|bearer)|\bbearer)(?: |%20)(?=\S{6})"""
    r"""|"(?:\w{0,40}(?:api_?key|secret|password|(?:secret|access)_key|(?:hf|auth)_token)|token)"""
    r"""": *(?="))['"]?([^\s'"]+)"""
)
# Such a secret would match ordinary text, and hiding that would give it away and spoil a log's diagnosis.
# It is still hidden wherever its own variable is shown.
_ORDINARY = re.compile(r"(?s).{0,5}|[A-Za-z][a-z]{5,6}")


class Source(Enum):
    """The kind of place that an entry came from."""

    SHELL = auto()
    ENV_FILE = auto()
    OVERRIDE = auto()
    """`-e NAME=VALUE`, or a program's own entry."""
    OPTION = auto()
    """An option that stands for one setting, such as `--port` or `-n`."""
    RECIPE = auto()


@dataclass(frozen=True)
class Entry:
    """A setting or a variable, as somebody gave it."""

    name: str
    value: str = field(repr=False)
    origin: str
    """Where it came from, for people to read. Logic goes by `source` and `prefixed`."""
    source: Source | None = field(default=None, compare=False)
    """Where the caller gives none, `origin` decides both this and `prefixed`."""
    prefixed: bool = field(default=False, compare=False)
    """It was written as `CONTAINER_X=value`, as eugr's launcher has it, and `name` is the X."""

    def __post_init__(self) -> None:
        if self.source is None:
            named = {INHERITED: Source.SHELL, "-n": Source.OPTION}.get(self.origin, Source.OVERRIDE)
            object.__setattr__(self, "source", Source.ENV_FILE if ", line " in self.origin else named)
            object.__setattr__(self, "prefixed", self.prefixed or ", as CONTAINER_" in self.origin)

    @property
    def inherited(self) -> bool:
        """It is one of the shell's own variables, which the user may not have meant for us."""
        return self.source is Source.SHELL and not self.prefixed

    @property
    def blank(self) -> bool:
        return not self.value.strip()

    def __str__(self) -> str:
        return f"{self.name}={clip(shown(self.name, self.value))} ({self.origin})"


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def clip(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."


def looks_secret(name: str, value: str) -> bool:
    """Whether the name is a secret's or close to one, as HFTOKEN, API_KEY_2 and HF_TOKNE are."""
    if is_secret(name):
        return True
    if _PLACE.search(name) or re.fullmatch(r"\d{1,5}|true|false", value):
        return False
    bare = name.upper().removeprefix("VLLM_")
    return bool(_SECRET_WORD.search(name) or (len(bare) < 12 and nearest(bare, ("API_KEY", "HF_TOKEN"), 0.8)))


def _with_scheme(name: str, value: str) -> str:
    """A proxy may be written as user:password@host."""
    return f"://{value}" if name.upper().endswith("_PROXY") and "://" not in value else value


def _embedded(value: str) -> list[str]:
    logins = [rest.rpartition("@")[0] for rest in _AFTER_SCHEME.findall(value)]
    passwords = [login.partition(":")[2] for login in logins]
    return [*logins, *passwords, *_HUB_TOKEN.findall(value), *_ASSIGNED.findall(value)]


def shown(name: str, value: str) -> str:
    """The value as it may be printed."""
    if value and looks_secret(name, value):
        return REDACTED
    text = _with_scheme(name, value)
    if name.upper().endswith(("_PROXY", "_ENDPOINT", "_URL")) and "@" in text:
        text, value = text.replace(" ", "%20"), value.replace(" ", "%20")  # a password may hold a space
    hidden = _ASSIGNED.sub(lambda found: found[0].removesuffix(found[1]) + REDACTED, hide_tokens(text))
    return hidden[len(text) - len(value) :]


def secrets_of(variables: Mapping[str, str]) -> set[str]:
    found = {value for name, value in variables.items() if looks_secret(name, value)}
    found.update(part for name, value in variables.items() for part in _embedded(_with_scheme(name, value)))
    return {secret for secret in found if not _ORDINARY.fullmatch(secret)}


def hide_logins(text: str) -> str:
    """Hide both the user and the password of every URL, since an index's token may stand as either."""
    return _AFTER_SCHEME.sub(_without_login, text)


def _without_login(found: re.Match[str]) -> str:
    login, at, rest = found[0].rpartition("@")
    return REDACTED + at + rest if login else found[0]


def hide_tokens(text: str) -> str:
    """Hide what is a secret by its shape alone: the user part of a URL, and a Hub token."""
    return _HUB_TOKEN.sub(REDACTED, hide_logins(text))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text
