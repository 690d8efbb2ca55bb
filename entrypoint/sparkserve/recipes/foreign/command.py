"""Find the one call of the engine in a filled-in command, and the variables that the command sets for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from posixpath import basename

from sparkserve.base.entries import clip, is_secret
from sparkserve.base.findings import Finding, Refusal, error, refuse, warning
from sparkserve.recipes.foreign.shell import ASSIGNMENT, MOD_INSTEAD, Statement, Word, statements

MAX_EXPANDED = 1_000_000

_VLLM = re.compile(
    r"(vllm|python[\d.]* (-u )?-m vllm\.entrypoints\.cli\.main) serve( |$)"
    r"|python[\d.]* (-u )?-m vllm\.entrypoints\.openai\.api_server( |$)"
)
SGLANG_CALL = re.compile(r"(sglang serve|python[\d.]* (-u )?-m sglang\.launch_server)(\s|$)")
_CALLS = {"vllm": _VLLM, "sglang": SGLANG_CALL}
_OTHER_ENGINES = re.compile(
    r"(?:python[\d.]* (?:-u )?-m )?(sglang|llama[-_](?:server|cpp)|trtllm|tensorrt_llm|ollama|lmdeploy|atlas)"
)
_WITHOUT_EFFECT = ("set", "echo", "true", ":")
_PREFIXES = ("exec", "env")


@dataclass
class Call:
    words: list[Word] = field(default_factory=list)
    """What follows `vllm serve`."""
    env: dict[str, Word | None] = field(default_factory=dict)
    """None for a variable that the command unsets."""
    findings: list[Finding] = field(default_factory=list)


def other_engine(name: str, where: str) -> Finding:
    if name in _CALLS:
        message = f"the command calls {name}, and `runtime` names another engine ({where})"
        return error("other-engine", message, f"Write `runtime: {name}`.")
    message = f"this recipe is for {clip(name, 40)}, which sparkserve does not run ({where})"
    return error("other-engine", message, "Run it with its own launcher, or pick a vLLM or SGLang recipe.")


def read_call(
    text: str, variables: Mapping[str, str], where: Callable[[int], str], engine: str = "vllm"
) -> Call:
    """Find the call of the engine in a shell command.

    `variables` are the recipe's and the user's own. The host's environment is never read.
    """
    return _Reader(variables, where, engine).read(text)


class _Reader:
    def __init__(self, variables: Mapping[str, str], where: Callable[[int], str], engine: str) -> None:
        self.variables, self.where, self.engine = dict(variables), where, engine
        self.call = Call()
        self.found = False
        self.expanded = 0
        self.comment: int | None = None
        """The line of the last comment since the call's last word."""

    def read(self, text: str) -> Call:
        refusals: list[Finding] = []
        try:
            for statement in statements(text, self._expand, self.where):
                refusals += self._take(statement)
        except Refusal as refusal:
            refusals += refusal.findings
        if refusals:
            raise Refusal(*refusals[:5])
        if not self.found:
            raise refuse(
                "no-command", f"the command never calls `{self.engine} serve` ({self.where(0)})", MOD_INSTEAD
            )
        if self.comment is not None:
            message = (
                f"the command ends in a comment ({self.where(self.comment)}), which under bash swallows "
                "every argument that a launcher appends"
            )
            fix = "Nothing here, where they are kept. For eugr's runner, move the comment out of `command`."
            self.call.findings.append(warning("trailing-comment", message, fix))
        return self.call

    def _expand(self, name: str, default: str | None, line: int) -> str:
        if is_secret(name):
            return f"${name}"  # stays a name: a secret belongs in the environment, not in a command
        if (value := self.variables.get(name) or default) is None:
            message = (
                f"the command needs a shell for ${name}, which the recipe never sets ({self.where(line)})"
            )
            self.call.findings.append(
                error("needs-shell", message, f"Write its value, or pass -e {name}=VALUE.")
            )
            return f"${name}"
        self.expanded += len(value)
        if self.expanded > MAX_EXPANDED:
            message = f"the command's variables make over {MAX_EXPANDED:,} characters ({self.where(line)})"
            raise refuse("value-too-large", message, "Put a long text in a file, and name that.")
        return value

    def _take(self, statement: Statement) -> list[Finding]:
        words = statement.words
        for line in statement.loose_backslashes:
            message = (
                f"blanks follow a line's final backslash ({self.where(line)}); bash would end the command"
            )
            self.call.findings.append(warning("loose-backslash", message, "Delete them. Here it continues."))
        problems = []
        if words and self.found and (words[0].text.startswith("-") or not words[0].text.isascii()):
            self._join(words)
        elif words:
            problems = self._run(words)
        if words or statement.comment is not None:
            self.comment = statement.comment if self.found else None
        return problems

    def _join(self, words: list[Word]) -> None:
        """Join flags on their own to the call above, which they were meant for, so that they are checked."""
        flags = ", ".join(word.text.partition("=")[0] for word in words if word.text.startswith("-"))
        if self.comment is None:
            last = self.call.words[-1] if self.call.words else words[0]
            cause, fix = f"a backslash is missing ({self.where(last.line)})", "End that line with ` \\`."
        else:
            cause = f"a comment ends the command ({self.where(self.comment)})"
            fix = "Move the comment out of the command; a backslash cannot continue over it."
        self.call.findings.append(error("missing-backslash", f"{cause}, which cuts off {clip(flags)}", fix))
        self.call.words += words

    def _run(self, words: list[Word]) -> list[Finding]:
        line, assigned = words[0].line, {}
        exporting = words[0].text == "export"
        words = words[exporting:]
        while words and (words[0].text in _PREFIXES or exporting or ASSIGNMENT.fullmatch(words[0].text)):
            if found := ASSIGNMENT.fullmatch(words[0].text):
                assigned[found[1]] = Word(found[2], words[0].line)
            elif exporting and words[0].text in self.variables:
                assigned[words[0].text] = Word(self.variables[words[0].text], words[0].line)
            words = words[1:]
        if not words:
            if not self.found:
                self.variables |= {name: word.text for name, word in assigned.items()}
                self.call.env |= assigned if exporting else {}
            return []
        program = basename(words[0].text)
        start = " ".join([program, *(word.text for word in words[1:5])])
        if (call := _CALLS[self.engine].match(start)) and not self.found:
            self.found = True
            self.call.env |= assigned
            self.call.words = words[len(call[0].split()) :]
        elif program == "unset" and not self.found:
            self.call.env |= dict.fromkeys(word.text for word in words[1:])
        elif not call and (engine := _OTHER_ENGINES.match(start)):
            return [other_engine(engine[1], self.where(line))]
        elif program not in _WITHOUT_EFFECT:
            what = f"a second `{self.engine} serve`" if call else f"`{clip(words[0].text, 60)}`"
            return [
                error(
                    "needs-shell",
                    f"the command needs a shell to run {what} ({self.where(line)})",
                    MOD_INSTEAD,
                )
            ]
        return []
