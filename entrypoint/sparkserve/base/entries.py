"""`NAME=value` pairs that remember where they came from, and which of them are secret."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

REDACTED = "<redacted>"
INHERITED = "the environment"
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_ID)?$", re.IGNORECASE
)
# A password in a URL, or the value of a flag such as --api-key.
_EMBEDDED = re.compile(
    r"://[^/\s:@]{0,200}:([^/\s@]{1,500})@|-(?:api|hf)[-_]?(?:k|t)\w{0,4}[= ]+['\"]?([^\s'\"]+)"
)
# A shorter secret would match ordinary words. It is still hidden wherever its own variable is shown.
_SHORTEST_SEARCHED = 6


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


def _embedded(value: str) -> list[str]:
    return [password or flag_value for password, flag_value in _EMBEDDED.findall(value)]


def shown(name: str, value: str) -> str:
    """The value as it may be printed."""
    if is_secret(name) and value:
        return REDACTED
    return redact(value, _embedded(value))


def secrets_of(variables: Mapping[str, str]) -> set[str]:
    found = {value for name, value in variables.items() if is_secret(name)}
    found.update(password for value in variables.values() for password in _embedded(value))
    return {secret for secret in found if len(secret) >= _SHORTEST_SEARCHED}


def hide_logins(text: str) -> str:
    """Hide both the user and the password of every URL, since an index's token may stand as either."""
    return re.sub(r"(?<=://)[^/\s]*@", f"{REDACTED}@", text)


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text
