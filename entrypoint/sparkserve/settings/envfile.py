"""Read `.env` with python-dotenv, and refuse each line that Compose would read differently."""

import re
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from sparkserve.base.entries import NAME, Entry, Source, clip, shown
from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, error, refuse, warning

MAX_LINES = 2_000

_EXPANDED_BY_COMPOSE = re.compile(r"\$[A-Za-z_{$]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


def read_env_file(path: Path, label: str | None = None) -> tuple[list[Entry], list[Finding]]:
    label = label or str(path)
    return parse_env(read_text(path, label), label)


def parse_env(text: str, label: str) -> tuple[list[Entry], list[Finding]]:
    if text.count("\n") > MAX_LINES:
        raise refuse(
            "file-too-large",
            f"{label} has more than {MAX_LINES:,} lines",
            "Check that this is the right file.",
        )
    entries: dict[str, Entry] = {}
    findings: list[Finding] = []
    for binding in parse_stream(StringIO(text)):
        source = binding.original.string.lstrip()
        skipped = binding.original.string.removesuffix(source).count("\n")
        origin = f"{label}, line {binding.original.line + skipped}"
        if binding.key is None and not binding.error:
            continue
        if binding.key is None or binding.value is None or not NAME.fullmatch(binding.key):
            findings.append(_malformed(source, origin))
            continue
        entry = Entry(binding.key, binding.value, origin, Source.ENV_FILE)
        if problem := _disagreement(entry, source.partition("=")[2]):
            findings.append(problem)
            continue
        if (earlier := entries.get(entry.name)) and earlier.value != entry.value:
            message = f"{entry.name} is set twice; {entry} replaces {earlier}"
            findings.append(warning("duplicate-env", message, "Delete one of the two lines."))
        entries[entry.name] = entry
    return list(entries.values()), findings


def _malformed(source: str, origin: str) -> Finding:
    # The line may be a pasted secret, so only a name in front of `=` or `:` is repeated.
    named = re.match(r"(?:export\s+)?([A-Za-z_]\w*)\s*[=:]|([A-Z_]+)\s*$", source)
    name = (named[1] or named[2]) if named else "NAME"
    return error(
        "bad-env-line",
        f"{origin} is not a valid {name}=value line: a part is missing, or its quotes do not pair up",
        f"Write {name}=value, or {name}='value' when the value holds quotes, # or $. Start a comment with #.",
    )


def _disagreement(entry: Entry, raw: str) -> Finding | None:
    """Find what Compose would read differently in `raw`, the line's text after the `=`."""
    quote = raw.lstrip(" \t")[:1]
    if quote and quote in _CURLY_QUOTES:
        straight = clip(shown(entry.name, entry.value.strip(_CURLY_QUOTES)))
        message = f"{entry.name} is wrapped in curly quotes ({entry.origin})"
        return error("pasted-punctuation", message, f"Write {entry.name}='{straight}'")
    if quote == "'":
        reason = "holds \\\\ or \\'" if re.search(r"\\[\\']", raw) else None
    elif _EXPANDED_BY_COMPOSE.search(entry.value) or (quote == '"' and "\\$" in entry.value):
        reason = "holds a $ outside single quotes"
    elif quote == '"':
        reason = "holds an unusual \\ escape" if re.search(r"\\['0]", raw.replace("\\\\", "")) else None
    elif re.search(r"[^\S ]#", raw.partition(" #")[0]):
        reason = "has a tab before its comment"
    else:
        reason = None
    if reason is None:
        return None
    return error(
        "ambiguous-env",
        f"{entry.name} {reason}, which Compose and other readers take differently ({entry.origin})",
        f"Write the whole value in single quotes, {entry.name}='value', with any comment on its own line.",
    )
