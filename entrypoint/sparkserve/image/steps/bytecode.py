"""Compile every module under the given folders to the same bytes on every machine. Standard library only.

The files carry their source's hash instead of its time, so a patched source still takes effect. What
`marshal` writes can depend on what its process compiled before, so the batches are the same on any number of
cores.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BATCH = 500
_COMPILE = (
    "import compileall, py_compile, sys\n"
    "for path in sys.argv[1:]:\n"
    # Wheels ship templates and examples for newer Pythons that do not compile; nothing imports those.
    "    compileall.compile_file(path, quiet=2, force=True,"
    " invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)"
)


def _compile(paths: list[str]) -> None:
    command = [sys.executable, "-B", "-S", "-W", "ignore", "-c", _COMPILE, *paths]
    subprocess.run(command, env={**os.environ, "PYTHONHASHSEED": "0"}, check=True)


def compile_folders(folders: Iterable[Path]) -> None:
    sources = sorted(str(path) for folder in folders for path in folder.rglob("*.py"))
    batches = [sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_compile, batches))


if __name__ == "__main__":
    compile_folders(map(Path, sys.argv[1:]))
