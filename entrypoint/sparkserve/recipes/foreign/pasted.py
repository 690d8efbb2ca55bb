"""Find the start of vLLM in pasted text: a script, a terminal's lines, or a post with code in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, refuse, warning
from sparkserve.base.yamlfile import Document
from sparkserve.recipes.foreign.braces import MAX_LENGTH
from sparkserve.recipes.foreign.docker_run import read_docker_run
from sparkserve.recipes.foreign.launch_cluster import read_launcher_options
from sparkserve.settings.rules import HOST_VARIABLES

MAX_LINES = 1000
MAX_BLOCKS = 50

_FENCE = re.compile(r"[ \t>]*(?:```|~~~)[\w+-]*[ \t]*")
_PROMPT = re.compile(
    r"[ \t]*(?:>[ \t]+)*(?:\([\w.-]+\) +)?"
    r"(?:(?:\[[^]]{1,200}\]|[\w.-]+@[\w.-]+(?:[: ][^\s$#%]*)?) ?[$#%] +"
    r"|[$%\u276f] +|# +(?=vllm serve|docker run))?"
)
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s'"])*+"""
_LAUNCH = re.compile(
    rf"(?P<before>(?:[^\n`'\"]{{1,300}}?(?:&&|;)[ \t]*)??)"
    rf"(?P<variables>(?:(?:env[ \t]+)?[A-Za-z_]\w*={_VALUE}(?:\s|\\\n)+)*+)"
    r"(?:(?:sudo(?: -E)?|nohup|exec|time|uv run)[ \t]+)*+"
    r"(?:[\w./~-]*launch-cluster\.sh(?P<launcher>\s[^;&|]{0,5000}?)(?<=\s)exec[\s\\]+)?"
    r"(?P<call>(?:[\w./~-]*/)?(?:vllm[ \t]+serve"
    r"|python[\d.]*[ \t]+(?:-u[ \t]+)?-m[ \t]+vllm\.entrypoints\.[\w.]+)"
    r"|(?P<docker>(?:docker|podman)[ \t]+(?:container[ \t]+)?run))(?=\s|\Z)"
)
_VARIABLES = re.compile(r"(?:export|unset)[ \t]+[A-Za-z_]\w*(?:=|[ \t;]|$)|[A-Za-z_]\w*=")
# Where the output goes, at the end of a line.
_OUTPUT = re.compile(r"""(?:[ \t\n\\]++(?:[12&]?>>?[ \t]*[^\s'"<>]+|\|&?[ \t]*tee [^'"\n]*+|&))++[ \t]*\Z""")
_SECRET_TO_FILL_IN = re.compile(r"\b(\w{0,40}(?:TOKEN|KEY))=<[^<>\n]{1,40}>")
_COMMENT = re.compile(r"""[ \t]#[^'"#]*+\Z""")
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*+"|\\.|(?<!\S)#[^\n]*""", re.DOTALL)
_OF_THEIR_MACHINE = re.compile(
    rf"(?:export[ \t]+)?(?:(?:LD_LIBRARY_|PYTHON)?PATH|CUDA_HOME|{'|'.join(HOST_VARIABLES)})={_VALUE}[ \t]*$"
)
_LONGEST_OUTPUT = 500


@dataclass(frozen=True)
class _Command:
    text: str
    line: int
    """Counted from 0."""


def check_size(text: str, label: str) -> None:
    fences = text.count("```") + text.count("~~~")
    if len(text) > MAX_LENGTH or text.count("\n") > MAX_LINES or fences > 2 * MAX_BLOCKS:
        limits = f"{MAX_LENGTH:,} characters, {MAX_LINES:,} lines or {MAX_BLOCKS} blocks of code"
        raise refuse("command-too-long", f"{label} passes the limit of {limits}", "Paste only the command.")


def is_command(text: str) -> bool:
    return _LAUNCH.match(text.strip()[:MAX_LENGTH]) is not None


def fenced_blocks(text: str) -> list[str]:
    """Each fenced block of Markdown, behind as many empty lines as keep its line numbers."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if _FENCE.fullmatch(line)]
    ends = zip(fences[::2], [*fences[1::2], len(lines)], strict=False)
    return ["\n" * (start + 1) + "\n".join(lines[start + 1 : end]) for start, end in ends]


def read_pasted(text: str, label: str) -> tuple[Document, list[Finding]]:
    """The one start of vLLM in `text`, with the variables set before it, as an eugr recipe would hold it."""

    def where(line: int) -> str:
        return f"{label}, line {line + 1}"

    commands = _code(_SECRET_TO_FILL_IN.sub(r"\1=$\1", text.replace("\u00a0", " ")))
    launch = _only_launch(commands, label)
    before = [command for command in commands if command.line < launch.line]
    found = _LAUNCH.match(launch.text)
    assert found is not None
    if lead := found["before"].rstrip("&; \t"):
        before += [_Command(part.strip(), launch.line) for part in re.split("&&|;", lead)]
    kept = [each for each in before if _VARIABLES.match(each.text) and not _OF_THEIR_MACHINE.match(each.text)]
    others = [each for each in (*before, *commands[commands.index(launch) + 1 :]) if each not in kept]
    findings = [_left_out(others, label)] if others else []

    data: dict[str, object] = {"recipe_version": "1"}
    rest = launch.text[found.end() :]
    if output := _OUTPUT.search(rest, max(0, len(rest) - _LONGEST_OUTPUT)):
        rest = rest[: output.start()]
    start = launch.line + found["variables"].count("\n")
    if found["docker"] or found["launcher"]:  # the container has only the variables that -e names
        kept = [replace(each, text=re.sub(r"^export\b", "", each.text)) for each in kept]
    if found["docker"]:
        run = read_docker_run(rest, lambda line: where(start + line))
        data["container"], findings = run.image, [*findings, *run.findings]
        call = f"{found['variables']};{run.command}"
    elif found["launcher"]:
        options = read_launcher_options(found["launcher"], lambda line: where(start + line))
        data |= {"container": options.image, "mods": options.mods}
        findings += options.findings
        lines = "\n" * launch.text.count("\n", found.end("variables"), found.start("call"))
        call = f"{found['variables']};{options.exports}{lines}{found['call']}{rest}"
    else:
        call = found["variables"] + found["call"] + rest
    script = ""
    for command in (*kept, _Command(call, launch.line)):
        script += ("\n" * (command.line - script.count("\n")) or ";") + command.text
    data["command"] = script.replace("{", "{{").replace("}", "}}")
    return _Pasted(label, data, {}), findings


class _Pasted(Document):
    """Its `command` has the lines of the pasted text."""

    def line_of(self, key: str, line: int) -> int | None:
        return line + 1


def _code(text: str) -> list[_Command]:
    """The commands of the fenced blocks; or else of the whole text; or else those in backticks."""
    fenced = [command for block in fenced_blocks(text) for command in _commands(block)]
    for commands in (fenced, list(_commands(text))):
        if any(_LAUNCH.match(command.text) for command in commands):
            return commands
    inline = (found for found in re.finditer(r"(?<!`)`{1,3}([^`\n]+)`", text))
    commands = [_Command(found[1].strip(), text.count("\n", 0, found.start())) for found in inline]
    return [each for each in commands if _LAUNCH.match(each.text) or _VARIABLES.match(each.text)]


def _commands(text: str) -> Iterator[_Command]:
    """Split text into commands, without their prompts. Any other line counts as a command of one line."""
    lines, number = text.split("\n"), 0
    while number < len(lines):
        prompt = _PROMPT.match(lines[number])
        command, first = lines[number][prompt.end() if prompt else 0 :].rstrip(), number
        number += 1
        ours = _LAUNCH.match(command) or _VARIABLES.match(command)
        while number < len(lines):
            following = re.sub(r"^[ \t]*> ", "", lines[number]).rstrip()
            if ours and re.search("['\"]", _QUOTED.sub("", command)):
                command += "\n" + following
            elif command.endswith("\\"):
                command += "\n" + (following or "\\")
            elif ours and re.match(r"[ \t]*--?[A-Za-z]", following):  # Markdown eats backslashes
                above, newline, last = command.rpartition("\n")
                command = above + newline + _COMMENT.sub("", last) + " \\\n" + following
            else:
                break
            number += 1
        if command and not command.startswith("#") and not _FENCE.fullmatch(command):
            yield _Command(command, first)


def _only_launch(commands: list[_Command], label: str) -> _Command:
    launches = [command for command in commands if _LAUNCH.match(command.text)]
    # A post may run other containers too, such as a chat page.
    launches = [each for each in launches if re.search("vllm|--model", each.text)] or launches
    if not launches:
        fix = (
            "Give a `vllm serve`, `python -m vllm...` or `docker run` command, or an eugr or sparkrun recipe."
        )
        raise refuse("no-command", f"{label} holds no start of vLLM", fix)
    if len(launches) > 1:
        lines = clip(", ".join(str(each.line + 1) for each in launches))
        raise refuse(
            "several-commands", f"{label} starts vLLM on lines {lines}", "Keep the one that you want."
        )
    return launches[0]


def _left_out(commands: list[_Command], label: str) -> Finding:
    """Only each line's first word is repeated, since the rest may be a secret."""
    named = ", ".join(f"{each.line + 1} ({clip(re.split('[ =]', each.text)[0], 20)!r})" for each in commands)
    message = f"these lines of {label} are left out: {clip(named)}"
    return warning("lines-left-out", message, "Nothing, unless one patches vLLM: put that in a run.sh mod.")
