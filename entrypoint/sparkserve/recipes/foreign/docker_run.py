"""Rewrite a pasted `docker run` as the variables and the call of vLLM that its container would get."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from posixpath import basename

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, refuse, warning
from sparkserve.recipes.foreign.shell import Word, statements

MAX_OPTIONS = 200

# Docker's options that take no value. Every other one takes one.
_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|init|privileged|detach|interactive|tty|read-only|publish-all|quiet|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|replace)"
)
_LONG = {"-e": "--env", "-v": "--volume", "-p": "--publish"}
_CACHE = re.compile(r"/\.cache(/|$)|/\.triton|/\.tilelang|huggingface")
# Brackets a variable that is still to be expanded. No text that we read holds this character.
_VARIABLE = "\0"


@dataclass
class DockerRun:
    image: str
    command: str
    """Shell text, with each word on the line that it came from."""
    findings: list[Finding] = field(default_factory=list)


def read_docker_run(text: str, where: Callable[[int], str]) -> DockerRun:
    """`text` is what follows `docker run`."""
    text = re.sub(r"\$\(pwd\)|`pwd`", "$PWD", re.sub(r"\$\(id -[ug]n?\)", "0", text))
    words = [word for statement in statements(text, unexpanded, where) for word in statement.words]
    options: list[tuple[str, Word]] = []
    while words and words[0].text.startswith("-"):
        word = words.pop(0)
        short = (
            None
            if word.text.startswith("--")
            else re.fullmatch(r"-[ditPq]*([^ditPq])=?(.*)", word.text, re.S)
        )
        name, _, value = (f"-{short[1]}", "", short[2]) if short else word.text.partition("=")
        if not _SWITCHES.fullmatch(name) and (value or words):
            options.append((_LONG.get(name, name), Word(value, word.line) if value else words.pop(0)))
    if len(options) > MAX_OPTIONS:
        message = f"`docker run` has more than {MAX_OPTIONS} options ({where(0)})"
        raise refuse("command-too-long", message, "Check that this is the right text.")
    if not words or _VARIABLE in words[0].text:
        raise refuse("no-command", f"`docker run` names no image ({where(0)})", "Write the image's name out.")
    image, *rest = words

    def given(name: str) -> list[Word]:
        return [value for option, value in options if option == name]

    rest = [Word(each.text, image.line) for each in given("--entrypoint")[-1:] if each.text] + rest
    rest, findings = _on_this_machine(rest, given("--volume"), where)
    findings += _left_out(options, where)
    exports = [Word(f"export {quoted(each.text)};", each.line) for each in given("--env")]
    call = _call(rest, image.line, given("--publish"))
    return DockerRun(image.text, _on_their_lines([*exports, *call]), findings)


def unexpanded(name: str, default: str | None, line: int) -> str:
    """Keep a variable in its word, for `quoted` to write again."""
    return _VARIABLE + (f"${{{name}}}" if default is None else f"${{{name}:-{default}}}") + _VARIABLE


def as_written(text: str) -> str:
    return text.replace(_VARIABLE, "")


def quoted(text: str) -> str:
    """The word as shell text, in which only the variables that `unexpanded` kept are expanded."""
    parts = enumerate(text.split(_VARIABLE))
    return "".join(part if number % 2 else part and shlex.quote(part) for number, part in parts) or "''"


def _call(words: list[Word], line: int, published: list[Word]) -> list[Word]:
    """The container's command. vLLM's own image has `vllm serve` as its entrypoint."""
    program = basename(words[0].text) if words else ""
    if program in ("bash", "sh") and len(words) == 3 and re.fullmatch(r"-\w*c", words[1].text):
        return [Word(as_written(words[2].text), words[2].line)]
    call = [Word(quoted(word.text), word.line) for word in words]
    if not re.fullmatch(r"vllm|python[\d.]*|exec|env", program):
        call.insert(0, Word("vllm" if program == "serve" else "vllm serve", line))
    spelt = " ".join(word.text for word in call)
    inside = found[1] if (found := re.search(r"--port[= ](\d+)", spelt)) else "8000"
    for mapping in published:  # clients know the port outside
        if (ports := re.search(rf"(\d+):{inside}(/tcp)?$", mapping.text)) and ports[1] != inside:
            kept = [
                word for at, word in enumerate(call) if "--port" not in (word.text[:6], call[at - 1].text)
            ]
            return [*kept, Word(f"--port {ports[1]}", call[-1].line)]
    return call


def _on_this_machine(
    words: list[Word], volumes: list[Word], where: Callable[[int], str]
) -> tuple[list[Word], list[Finding]]:
    """Give each path under a mount as the host has it, and name the mounts that this does not replace."""
    findings = []
    for volume in volumes:
        outside, _, inside = volume.text.partition(":")
        inside = inside.partition(":")[0].rstrip("/")
        under = re.compile(rf"^(--[\w-]+=)?{re.escape(inside)}(?=/|$)")
        used = bool(inside) and any(under.match(word.text) for word in words)
        if used and outside.startswith("/") and _VARIABLE not in outside:
            start = outside.rstrip("/").replace("\\", "\\\\")
            words = [Word(under.sub(rf"\g<1>{start}", word.text), word.line) for word in words]
        elif used or not _CACHE.search(inside):
            mount = clip(as_written(volume.text))
            message = f"the mount {mount} is left out ({where(volume.line)})"
            findings.append(
                warning("key-not-followed", message, "Pass it to `run` with -v, if it is needed.")
            )
    return words, findings


def _left_out(options: list[tuple[str, Word]], where: Callable[[int], str]) -> Iterator[Finding]:
    """Warn of the options that change what is served. compose.yaml has its own for the hardware."""
    fixes = {
        "--env-file": "Pass --config FILE to `run`.",
        "--mount": "Pass it to `run` with -v, if it is needed.",
    }
    for name, value in options:
        if name in fixes:
            yield warning("key-not-followed", f"{name} is left out ({where(value.line)})", fixes[name])


def _on_their_lines(words: list[Word]) -> str:
    text = ""
    for word in words:
        ended = not text.strip() or text.endswith(";")
        text += ("\n" if ended else " \\\n") * (word.line - text.count("\n")) + f" {word.text}"
    return text
