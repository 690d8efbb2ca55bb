"""Read `.env` with python-dotenv, and refuse each line that Compose would read differently."""

import codecs
import json
import re
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from sparkserve.base.entries import NAME, Entry, Source, clip, is_secret, shown
from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.settings.general import FLAG_SETTINGS

MAX_LINES = 2_000
MAX_LINE = 131_072
MAX_SPACES = 500
"""In a row. The parser's time grows with the square of their number."""
PLACEHOLDERS = ("a-long-random-text", "hf_your_token", "hf_...")

_EXPANDED_BY_COMPOSE = re.compile(r"\$[A-Za-z_{$]")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_PATHS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "MODEL_PATH")
_PLAIN_VALUES = ("VLLM_", "NCCL_", "GLOO_", "HF_", "UCX_", "ETH_IF", "IB_IF", "SERVED_MODEL_NAME", "LOCAL_IP")
"""The starts of names whose values are numbers, words, addresses or paths."""
_COMMAND = "is a command, which nothing runs", "Run it yourself, and write what it prints."
_EXAMPLE = "is an example's placeholder", "Put your own there, or delete the line."
_ASSIGNMENT = re.compile(r"\n[ \t]*(?:export +)?([A-Z_][A-Z0-9_]*(?= *=)|(?i:api_key|hf_token)(?= *[=:]))")
_JOINED = re.compile(r"(?<!_)(API_KEY|HF_TOKEN)=")
_JOINED_SETTING = re.compile(
    rf"(?<![_-])({'|'.join(FLAG_SETTINGS)}|BIND_ADDRESS|MODEL_PATH|CLUSTER_NODES|EXTRA_VLLM_ARGS"
    r"|(?<![A-Z])(?:PORT|RECIPE)|(?<=\s)(?:VLLM|NCCL)_[A-Z0-9_]+)="
)
_PLACEHOLDER = re.compile(r"(?i)<.*>|(hf_)?your[-_ ]?(hf|api|huggingface)?[-_ ]?(key|token)([-_ ]?here)?")
_JOINED_TO_COMMENT = re.compile(r"[^#]*#.*[a-z0-9.](API_KEY|HF_TOKEN)=")
_PASTED_KEY = re.compile(r"(?=\w*[a-z])(?:[A-Za-z0-9]{8,}|(?=\w*\d)\w{8,})|hf_\w{6,}|[A-Z0-9]{20,}")


def read_env_file(path: Path, label: str | None = None) -> tuple[list[Entry], list[Finding]]:
    label = label or str(path)
    entries, findings = parse_env(read_text(path, label), label)
    if path.is_file() and (form := _form_compose_misreads(path.read_bytes(), entries)):
        message = f"{label} {form}, which plain `docker compose` does not read as sparkserve does"
        findings.append(warning("ambiguous-env", message, "Save it as UTF-8 with LF line ends."))
    return entries, findings


def _form_compose_misreads(data: bytes, entries: list[Entry]) -> str | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "is UTF-16"
    if re.search(rb"\r[^\r\n]", data):
        return "ends lines with CR alone"
    return "has CRLF inside a value" if b"\r\n" in data and any("\n" in e.value for e in entries) else None


def with_json_quoted(flags: str) -> str | None:
    """The flags with single quotes around each JSON object, or None if they hold no valid one."""
    parts, rest = [], flags
    while (start := rest.find("{")) >= 0:
        try:
            _, end = json.JSONDecoder().raw_decode(rest, start)
        except (ValueError, RecursionError):
            return None
        parts.append(rest[:start].rstrip("'\"") + f"'{rest[start:end]}'")
        rest = rest[end:].lstrip("'\"")
    return "".join(parts) + rest if parts else None


def working_extra_args(flags: str) -> str | None:
    """The fix for flags whose JSON has lost its quotes, or has too many."""
    quoted = with_json_quoted(flags)
    return quoted and f"Write it with no outer quotes: EXTRA_VLLM_ARGS={shown('', quoted)}"


def parse_env(text: str, label: str) -> tuple[list[Entry], list[Finding]]:
    if text.count("\n") > MAX_LINES:
        raise refuse(
            "file-too-large",
            f"{label} has more than {MAX_LINES:,} lines",
            "Check that this is the right file.",
        )
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_LINE or any(len(gap) > MAX_SPACES for gap in re.findall(r"\s+", line)):
            message = (
                f"{label}, line {number} has over {MAX_LINE:,} characters, or {MAX_SPACES} spaces in a row"
            )
            raise refuse("line-too-long", message, "Shorten it. Put a long value in a file, and name that.")
    entries: dict[str, Entry] = {}
    findings: list[Finding] = []
    for binding in parse_stream(StringIO(text)):
        source = binding.original.string.lstrip()
        skipped = binding.original.string.removesuffix(source).count("\n")
        origin = f"{label}, line {binding.original.line + skipped}"
        if binding.key is None and not binding.error:
            if joined := _JOINED_TO_COMMENT.match(source):
                findings.append(_joined(joined[1], origin))
            continue
        if binding.key and binding.value in ("", "=") and _PASTED_KEY.fullmatch(binding.key):
            findings.append(_malformed("", origin))
            continue
        quoted_name = re.match(r"(export\s+)?'", source)
        if binding.key is None or binding.value is None or quoted_name or not NAME.fullmatch(binding.key):
            findings.append(_malformed(source, origin))
            continue
        entry = Entry(binding.key, binding.value, origin, Source.ENV_FILE)
        raw = source.partition("=")[2]
        if problem := _slip(entry, raw) or _disagreement(entry, raw):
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
    flags = source.partition("=")[2].strip()
    flags = flags[1:-1] if flags[:1] == flags[-1:] and flags[:1] in "'\"" else flags
    working = working_extra_args(flags) if name == "EXTRA_VLLM_ARGS" else None
    if source.startswith("--"):
        working = "Put flags after EXTRA_VLLM_ARGS=, all on that one line and without backslashes."
    return error(
        "bad-env-line",
        f"{origin} is not a valid {name}=value line: a part is missing, or its quotes do not pair up",
        working
        or f"Write {name}=value, or {name}='value' if it holds quotes, # or $. Start a comment with #.",
    )


def _joined(name: str, origin: str) -> Finding:
    message = f"{name}= stands in the middle of a line, and so sets nothing ({origin})"
    return error("bad-env-line", message, f"Start a new line before {name}=.")


def _slip(entry: Entry, raw: str) -> Finding | None:
    """Find a line that every reader takes the same way, and that nobody means."""
    name, value, bare = entry.name, entry.value, raw.lstrip(" \t")[:1] not in ("'", '"')
    holds_flags = name.endswith(("ARGS", "FLAGS", "OPTS", "OPTIONS"))
    if swallowed := _ASSIGNMENT.search(raw.rstrip() if "\n" in value else ""):
        reason = f"opens a quote that takes in the line of {swallowed[1]}"
        fix = "Close the quote on its line."
    elif joined := (
        _JOINED.search(value)
        or _JOINED_TO_COMMENT.match(raw)
        or (bare and not holds_flags and not is_secret(name) and _JOINED_SETTING.search(value))
    ):
        return _joined(joined[1], entry.origin)
    elif bare and value.startswith("#"):
        reason = "has a comment in place of a value"
        fix = f"Give it a value or delete the line. If the # is meant, write {name}='#...'."
    elif is_secret(name):
        return _slip_in_secret(entry, bare=bare)
    elif bare and not holds_flags and re.fullmatch(r"""[\w.,:/-]+["']""", value):
        reason, fix = "ends in a stray quote", f"Write {name}={clip(shown(name, value[:-1]))}"
    elif bare and name.startswith(_PLAIN_VALUES) and (mistake := _not_plain(value)):
        reason, fix = mistake
    elif re.search("[\u200b\u2060\ufeff]", value):
        reason, fix = "holds an invisible character", "Type the line again."
    elif name == "SERVED_MODEL_NAME" and re.fullmatch(r"\[.*\]", value):
        names = ",".join(re.findall(r"""[^][\s,"']+""", value))
        reason, fix = "is written as a list", f"Write {name}={clip(names)}"
    else:
        return None
    return error("bad-env-line", f"{name} {reason} ({entry.origin})", fix)


def _not_plain(value: str) -> tuple[str, str] | None:
    """What shows that a value was written for a shell or for a reader, and the fix."""
    if re.search(r"\$\(|`", value):
        return _COMMAND
    if re.fullmatch(r"<[^<>]+>", value):
        return _EXAMPLE
    if re.search(r";$|\s(;|//)|#\s", value):
        return "ends in a semicolon or a comment", "Remove it. A comment starts with a space and a #."
    return None


def _slip_in_secret(entry: Entry, *, bare: bool) -> Finding | None:
    value = entry.value
    if re.fullmatch(r"\$\(.*\)|`.*`", value):
        reason, fix = _COMMAND
    elif bare and re.search(r"""["'`\u2019\u201d]$|#\s|\s(//|;)""", value) and value[0] not in _CURLY_QUOTES:
        reason = "ends in a stray quote or a comment"
        fix = "Remove it, or quote the whole value if it is meant."
    elif re.fullmatch(r"""(["']).*\1""", value):
        reason, fix = "is in two pairs of quotes", "Remove one pair."
    elif entry.name in ("API_KEY", "HF_TOKEN") and (value in PLACEHOLDERS or _PLACEHOLDER.fullmatch(value)):
        reason, fix = _EXAMPLE
    else:
        return None
    return error("bad-env-line", f"{entry.name} {reason} ({entry.origin})", fix)


def _unexpanded(entry: Entry) -> Finding:
    name, value = entry.name, entry.value
    message = f"{name} holds a $ outside single quotes, which Compose expands and sparkserve does not"
    if name in _PATHS:
        fix = written_out(entry)
    elif not is_secret(name) and (default := re.fullmatch(r"\$\{\w+:?-([\w.,:/-]+)\}", value)):
        fix = f"Nothing is expanded. Write {name}={clip(default[1])}"
    elif is_secret(name) and not re.fullmatch(r"\$\{?[A-Z_]+\}?", value):
        fix = f"Write the whole value in single quotes, {name}='value'."
    else:
        fix = (
            f"Write the value out: nothing is expanded. Only if the $ itself is meant, write {name}='value'."
        )
    return error("ambiguous-env", f"{message} ({entry.origin})", fix)


def written_out(entry: Entry) -> str:
    """The fix for a path that names a variable."""
    home = str(Path.home()) if entry.name == "MODEL_PATH" else "~"
    path = re.sub(r"^\$(HOME\b|\{HOME\})", lambda _: home, entry.value)
    example = "/the/full/path" if re.search("[$%]", path) else clip(path)
    return f"Nothing is expanded, in quotes or out. Write {entry.name}={example}"


def _disagreement(entry: Entry, raw: str) -> Finding | None:
    """Find what Compose would read differently in `raw`, the line's text after the `=`."""
    quote = raw.lstrip(" \t")[:1]
    if quote and quote in _CURLY_QUOTES:
        straight = clip(shown(entry.name, entry.value.strip(_CURLY_QUOTES)))
        message = f"{entry.name} is wrapped in curly quotes ({entry.origin})"
        return error("pasted-punctuation", message, f"Write {entry.name}='{straight}'")
    if quote.isspace() and quote != "\n" and entry.value:
        message = f"{entry.name} has an unusual space after its = ({entry.origin})"
        return error("pasted-punctuation", message, "Delete that space.")
    if quote == "'":
        reason = "holds \\\\ or \\'" if re.search(r"\\[\\']", raw) else None
    elif _EXPANDED_BY_COMPOSE.search(entry.value) or (quote == '"' and "\\$" in entry.value):
        return _unexpanded(entry)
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
