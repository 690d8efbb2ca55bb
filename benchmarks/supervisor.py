"""The supervisor's memory and CPU when idle, and its memory while 1 GB of log passes through.

    python -m benchmarks.supervisor

The engine is the tests' scripted one, and the settings are the defaults. Exits 1 if a limit is missed.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from sparkserve.protocol.state import boot_logs
from sparkserve.settings.supervision import Supervision
from tests.support.supervised import Supervised

MAX_MEGABYTES = 80
MAX_IDLE_PERCENT = 1
MAX_GROWTH_MEGABYTES = 5


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def has_flooded(log: Path) -> bool:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        return b"The flood is over" in file.read()


def measure(node: Supervised, idle_seconds: float, log_bytes: int) -> bool:
    node.reaches(status="ready")
    process = psutil.Process(node.process.pid)
    spent = cpu_seconds(process)
    time.sleep(idle_seconds)
    idle_percent = 100 * (cpu_seconds(process) - spent) / idle_seconds
    idle = peak = process.memory_info().rss / 1e6
    print(f"idle for {idle_seconds:g} s: {idle:.1f} MB resident, {idle_percent:.2f}% of a core")

    (log,) = boot_logs(node.state_dir)
    began, spent = time.monotonic(), cpu_seconds(process)
    node.script(flood=log_bytes)
    while not has_flooded(log):
        peak = max(peak, process.memory_info().rss / 1e6)
        time.sleep(0.05)
    print(
        f"{log_bytes / 1e9:g} GB of log in {time.monotonic() - began:.0f} s "
        f"({cpu_seconds(process) - spent:.0f} s of CPU): at most {peak:.1f} MB resident, "
        f"{log.stat().st_size / 2**20:.0f} MiB on disk, {node.state.restarts} restarts"
    )
    return peak < min(MAX_MEGABYTES, idle + MAX_GROWTH_MEGABYTES) and idle_percent < MAX_IDLE_PERCENT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--idle-seconds", type=float, default=120)
    parser.add_argument("--log-bytes", type=int, default=10**9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        node = Supervised(Path(folder), tunables=Supervision().model_dump(), output=os.devnull)
        try:
            return 0 if measure(node, args.idle_seconds, args.log_bytes) else 1
        finally:
            node.close()


if __name__ == "__main__":
    sys.exit(main())
