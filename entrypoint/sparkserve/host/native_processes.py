"""Find and end a native server's processes by a variable that they all inherit.

That works before the supervisor has a state file, after it was killed, and without the state folder.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from sparkserve.base.findings import refuse
from sparkserve.base.paths import state_root

_MARK = "SPARKSERVE_NATIVE_SERVER"
_PATIENCE = 60


def mark(folder: Path) -> dict[str, str]:
    """Return the variables that make a server's processes known by its state folder."""
    # vLLM retitles its processes, which without SPT_NOENV overwrites what /proc shows of their variables.
    return {_MARK: str(folder.resolve()), "SPT_NOENV": "1"}


def by_recipe() -> dict[str, list[psutil.Process]]:
    """Find the processes of this state folder's native servers."""
    found, root = defaultdict(list), state_root().resolve()
    for process in psutil.process_iter(["environ"]):
        folder = Path((process.info["environ"] or {}).get(_MARK, ""))
        if folder.parent == root and process.pid != os.getpid():
            found[folder.name].append(process)
    return dict(found)


def end(name: str) -> bool:
    """End a recipe's processes and remove their shared memory. Returns whether there were any."""
    if not (processes := by_recipe().get(name)):
        return False
    shared = _shared_memory(processes)
    supervisors = [process for process in processes if _is_entrypoint(process)]
    for process in supervisors:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    deadline = time.monotonic() + _PATIENCE
    while any(map(_is_entrypoint, supervisors)) and time.monotonic() < deadline:
        time.sleep(0.05)

    deadline = time.monotonic() + _PATIENCE
    while left := by_recipe().get(name):
        if time.monotonic() > deadline:
            message = f"even SIGKILL has not ended these processes of {name}: {pids(left)}"
            raise refuse("stop-failed", message, "They are stuck in a driver. Restart the machine.")
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
    if shared := {path for path in shared if os.path.exists(path)}:
        for path in shared - _shared_memory(psutil.process_iter()):
            Path(path).unlink(missing_ok=True)
    return True


def pids(processes: Sequence[psutil.Process]) -> str:
    return ", ".join(str(process.pid) for process in processes)


def _is_entrypoint(process: psutil.Process) -> bool:
    try:
        return "entrypoint" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def _shared_memory(processes: Iterable[psutil.Process]) -> set[str]:
    """List the files in /dev/shm that these processes have mapped, of the kinds that Python makes."""
    paths: set[str] = set()
    for process in processes:
        with suppress(psutil.Error):  # it has just ended, or is another user's
            paths.update(each.path for each in process.memory_maps() if each.path.startswith("/dev/shm/psm_"))
    return paths
