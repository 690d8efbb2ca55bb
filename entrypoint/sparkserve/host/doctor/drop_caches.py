"""Drops the whole page cache. It needs root and slows every other program, so it runs only on request."""

import os
import subprocess
from collections.abc import Callable, Sequence

from sparkserve.base.findings import refuse

_SCRIPT = "sync && echo 3 > /proc/sys/vm/drop_caches"


def drop_caches(run: Callable[[Sequence[str]], int] = subprocess.call) -> None:
    command = [*(["sudo"] if os.geteuid() else []), "sh", "-c", _SCRIPT]
    try:
        status = run(command)
    except FileNotFoundError:
        cause = f"{command[0]} is not installed"
    else:
        if status == 0:
            return
        cause = f"exit status {status}"
    raise refuse(
        "drop-caches-failed",
        f"The page cache could not be dropped ({cause})",
        f"As root, run `{_SCRIPT}`. `sparkserve doctor --release-weights` needs no privileges.",
    )
