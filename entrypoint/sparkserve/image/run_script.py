"""Run one of our standard-library scripts inside a container or an image, and read what it prints."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sparkserve.base.console import say
from sparkserve.base.findings import refuse
from sparkserve.image import docker


@contextmanager
def _launcher(subject: docker.Subject, program: str) -> Iterator[list[str]]:
    if subject.container and subject.running:
        yield ["exec", "--user=0", subject.container, program]
        return
    run = [*docker.LOOK_INSIDE, f"--entrypoint={program}"]
    if not subject.container:
        yield [*run, subject.image]
        return
    say(f"{subject.name} is not running, so a temporary snapshot of it is read.")
    snapshot = docker.run("commit", subject.container).split()[-1]
    try:
        yield [*run, snapshot]
    finally:
        docker.attempt("image", "rm", "--force", "--no-prune", snapshot)


@contextmanager
def output_of(subject: docker.Subject, program: str, *arguments: str, fix: str) -> Iterator[IO[bytes]]:
    """The program's standard output. Its failure is a refusal, also where that cut the output short."""
    with (
        _launcher(subject, program) as launcher,
        tempfile.TemporaryFile() as errors,
        docker.start(
            *launcher, *arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        assert process.stdout
        try:
            yield process.stdout
        except EOFError as problem:
            said = str(problem)
        else:
            said = ""
        said += process.stdout.read().decode(errors="replace")
        if process.wait() or said:
            errors.seek(0)
            cause = (errors.read().decode(errors="replace").strip() or said)[-600:]
            raise refuse("cannot-inspect", f"{program} failed in {subject.name}: {cause}", fix)


def script(module_file: str) -> list[str]:
    """Python's arguments to run a module that the subject need not have."""
    return ["-B", "-c", Path(module_file).read_text(encoding="utf-8")]
