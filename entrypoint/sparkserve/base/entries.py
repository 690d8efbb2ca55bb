"""`NAME=value` pairs that remember where they came from, and which of them are secret."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from sparkserve.base.findings import Finding, nearest

REDACTED = "<redacted>"
INHERITED = "the environment"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_ID)?$", re.IGNORECASE
)
_SECRET_WORD = re.compile(
    r"(?i)(TOKEN|APIKEYS?|SECRETS?|PASS(WORD|WD|PHRASE)S?|CREDENTIALS?|CONNECTION_STRING|COOKIE|BEARER"
    r"|(^|_)(KEYS?|PASS|AUTH|AUTHORIZATION|PW)|_PWD|_PAT)\d*(_|$)|KEY\d*$"
)
_SECRET_FLAG = re.compile(r"(?:api-?keys?|secret|password|(?:--|hf-|auth-|access-)token)$")
_ADDRESSES = ("_PROXY", "_ENDPOINT", "_URL")
_PLACE = re.compile(r"(?i)_(PATH|FILE|DIR|SOCK)$")
# All of a URL before its last @. A token may stand as the user, and a password may hold @ or /.
_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
_HUB_TOKEN = re.compile(
    r"(hf_[A-Za-z0-9]{20,}|(?<![\w/.-])hf_(?!overrides|transfer|config|models|process)[A-Za-z0-9]{6,}(?![\w/]))"
)
_VALUE = r"""['"]?(?!<|(?:value|VALUE|\.\.\.)(?!\S))([^\s'"]+)"""
# In a line, a query or a command.
_ASSIGNED = re.compile(
    r"(?:API_?KEYS?|TOKEN|SECRET|PASSWORD"
    rf"|(?i:api[-_]?key|password|secret|(?:^|[?&;,\s_])token|[?&](?:key|sig|signature)))={_VALUE}"
)
_KEYS_OF_FLAG = re.compile(r"""\bapi[-_]keys? +((?:['"]?[^\s'"<-][^\s'"]*['"]?(?: +(?=[^\s-]))?)+)""")
_AFTER_ITS_NAME = (
    _KEYS_OF_FLAG,
    _ASSIGNED,
    re.compile(rf"(?:-(?:api|hf)[-_]?[kt]\w{{0,4}}|(?:--|\.)(?:token|password|secret|api_key))[= ]+{_VALUE}"),
    re.compile(
        rf"(?i:(?:authorization[=:] ?(?:basic|bearer)|\bbearer)(?: |%20)|api-key: ?)(?=\S{{6}}){_VALUE}"
    ),
    re.compile(
        r'(?i:"(?:[\w-]{0,40}(?:api[-_]?key|secret|password|(?:secret|access)_key|(?:hf|auth|access)_?token)'
        r'|token|authorization)"): *"(?!<)([^"]+)'
    ),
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
    """An address may be written as user:password@host."""
    has_login = name.upper().endswith(_ADDRESSES) or re.match(r"[\w.-]+:[^\s/@]+@(?!sha256:)", value)
    return f"://{value}" if has_login and "://" not in value else value


def _embedded(value: str) -> list[str]:
    logins = [rest.rpartition("@")[0] for rest in _AFTER_SCHEME.findall(value)]
    passwords = [login.partition(":")[2] for login in logins]
    named = [found for pattern in _AFTER_ITS_NAME for found in pattern.findall(value)]
    keys = [key.strip("'\"") for found in _KEYS_OF_FLAG.findall(value) for key in found.split()]
    return [*logins, *passwords, *_HUB_TOKEN.findall(value), *named, *keys]


def shown(name: str, value: str) -> str:
    """The value as it may be printed."""
    if value and looks_secret(name, value):
        return REDACTED
    text = _with_scheme(name, value)
    if name.upper().endswith(_ADDRESSES) and "@" in text:
        text, value = text.replace(" ", "%20"), value.replace(" ", "%20")  # a password may hold a space
    hidden = hide_tokens(text)
    for pattern in _AFTER_ITS_NAME:
        hidden = pattern.sub(_without_value, hidden)
    return hidden[len(text) - len(value) :]


def _without_value(found: re.Match[str]) -> str:
    return found[0].removesuffix(found[1]) + REDACTED


def shown_words(words: Iterable[str]) -> list[str]:
    """A command as it may be printed. A flag whose name is close to a secret's has its values hidden."""
    result, name = [], ""
    for word in words:
        if is_flag := word.startswith("--"):
            name = word[2:].replace("-", "_") if _SECRET_FLAG.search(word) else ""
        result.append(shown("" if is_flag else name, word))
    return result


def shown_finding(finding: Finding, secrets: Collection[str] = ()) -> Finding:
    """The finding without these secrets, and without any that its own text gives away."""
    message = _ASSIGNED.sub(_without_value, hide_tokens(redact(finding.message, secrets)))
    return replace(finding, message=message, fix=hide_tokens(redact(finding.fix, secrets)))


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
