"""A dry run's time and memory beside sparkrun's, and how soon oversized input is refused.

    python -m benchmarks.dry_run

sparkrun is installed into a temporary venv, which needs Python 3.12. Both tools run without a network
(`unshare`). Exits 1 if ours takes over half of sparkrun's time, or 100 MB.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.paths import project_root
from sparkserve.lock.indexes import pip_settings
from sparkserve.lock.uv import run_uv

PEER = "sparkrun==0.4.2"
MAX_RATIO = 0.5
MAX_MEGABYTES = 100
# recipes/qwen3-4b.yaml, in sparkrun's format.
PEER_RECIPE = """\
model: Qwen/Qwen3-4B-Instruct-2507
runtime: vllm
container: vllm-node
defaults: {port: 8000, max_model_len: 32768, gpu_memory_utilization: 0.3}
command: >-
  vllm serve {model} --port {port} --max-model-len {max_model_len}
  --gpu-memory-utilization {gpu_memory_utilization} --max-num-seqs 16 --max-num-batched-tokens 8192
  --enable-prefix-caching --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser hermes
"""
# With these, and with no registries, sparkrun spends no time on requests that cannot succeed.
NO_LOOKUPS = {"HF_HUB_OFFLINE": "1", "SPARKRUN_NO_TELEMETRY": "1"}
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@dataclass
class Case:
    name: str
    command: Sequence[str | Path]
    status: int = 0
    seconds: list[float] = field(default_factory=list)
    megabytes: float = 0

    def run(self, home: Path) -> None:
        command = ["unshare", "--map-root-user", "--net", *self.command]
        with tempfile.TemporaryFile("w+") as output:
            began = time.perf_counter()
            env = {"PATH": os.environ["PATH"], "HOME": str(home), **NO_LOOKUPS}
            process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            self.seconds.append(time.perf_counter() - began)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != self.status:
                output.seek(0)
                sys.exit(f"{self.name} exited with {process.returncode}:\n{output.read()}")
        self.megabytes = max(self.megabytes, usage.ru_maxrss * 1024 / 1e6)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[1:])  # the first run fills the caches


def install_peer(venv: Path, python: str) -> Path:
    for words in (
        ["venv", "--no-project", f"--python={python}", str(venv)],
        ["pip", "install", "--compile-bytecode", f"--python={venv}/bin/python", PEER],
    ):
        run_uv(words, pip_settings(), code="peer", task=f"install {PEER}", fix="Name a 3.12 with --python.")
    return venv / "bin" / "sparkrun"


def make_cases(folder: Path, python: str) -> list[Case]:
    files = {"peer.yaml": PEER_RECIPE, "bomb.yaml": ALIAS_BOMB, "none.env": ""}
    files[".config/sparkrun/registries.yaml"] = "registries: []\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with (folder / "large.yaml").open("w") as large:  # in pieces: a child's peak memory starts at ours
        large.writelines("# x\n" * 10**4 for _ in range(1000))
    subprocess.run([project_root() / "scripts/sparkserve", "--version"], check=True)  # sets itself up
    ours = [project_root() / "run-recipe.sh", "--solo", "--dry-run", f"--config={folder}/none.env"]
    peer = [install_peer(folder / "venv", python), "run", folder / "peer.yaml", "--dry-run"]
    return [
        Case(PEER, [*peer, "--hosts=localhost", "--no-auto-detect", "--no-sync-tuning"]),
        Case("sparkserve, qwen3-4b", [*ours, "qwen3-4b"]),
        Case("sparkserve, sparkrun's file", [*ours, folder / "peer.yaml"]),
        Case("sparkserve, deepseek-v4-flash-exl3-k2", [*ours, "deepseek-v4-flash-exl3-k2"]),
        Case("refusing an alias bomb", [*ours, folder / "bomb.yaml"], status=1),
        Case("refusing a 40 MB recipe", [*ours, folder / "large.yaml"], status=1),
        Case("refusing a 40 MB .env", [*ours, f"--config={folder}/large.yaml", "demo"], status=1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--python", default=">=3.12", help="the interpreter for sparkrun")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        peer, *ours = cases = make_cases(Path(folder), args.python)
        for _ in range(args.runs + 1):
            for case in cases:
                case.run(Path(folder))
    for case in cases:
        ratio = case.median / peer.median
        print(f"{case.name:<40} {case.median:.3f} s  {ratio:.2f} of sparkrun's  {case.megabytes:.0f} MB")
    return int(any(case.median > MAX_RATIO * peer.median or case.megabytes > MAX_MEGABYTES for case in ours))


if __name__ == "__main__":
    sys.exit(main())
