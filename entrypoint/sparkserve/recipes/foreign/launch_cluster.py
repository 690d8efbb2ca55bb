"""Read the options of a pasted `launch-cluster.sh OPTIONS exec vllm serve ...`, which is eugr's launcher."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, warning
from sparkserve.recipes.foreign.docker_run import as_written, quoted, unexpanded
from sparkserve.recipes.foreign.shell import statements

# These say how to start it, and nothing of what is served.
_OF_ONE_START = ("--solo", "-d", "--no-ray", "--name")


@dataclass
class LauncherOptions:
    image: str = "vllm-node"
    mods: list[str] = field(default_factory=list)
    exports: str = ""
    """Shell text, on one line."""
    findings: list[Finding] = field(default_factory=list)


def read_launcher_options(text: str, where: Callable[[int], str]) -> LauncherOptions:
    """`text` is what stands between the script's name and `exec`."""
    words = [word for statement in statements(text, unexpanded, where) for word in statement.words]
    options, left_out = LauncherOptions(), []
    for word, following in zip(words, [*(each.text for each in words[1:]), ""], strict=False):
        if word.text == "-t":
            options.image = as_written(following)
        elif word.text == "--apply-mod":
            options.mods.append(as_written(following))
        elif word.text in ("-e", "--env"):
            options.exports += f"export {quoted(following)};"
        elif word.text.startswith("-") and word.text not in _OF_ONE_START:
            left_out.append(as_written(word.text).partition("=")[0])
    if left_out:
        message = f"these options of launch-cluster.sh are left out: {clip(', '.join(left_out))} ({where(0)})"
        options.findings.append(
            warning("key-not-followed", message, "Pass them to `run`, if they are needed.")
        )
    return options
