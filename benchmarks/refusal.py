"""How long a real container takes to refuse a breach of each of the three rules.

    python -m benchmarks.refusal

It needs what `scripts/test.sh setup` installs. Exits 1 if a refusal takes over 3 s.
"""

import statistics
import sys
import tempfile
from datetime import datetime

from sparkserve.image.build import ensure_image
from tests.support.checkout import Compose
from tests.support.serving import BASE_IMAGE

MAX_SECONDS = 3
RUNS = 3
BREACHES = ("MAX_NUM_SEQS=", "CUTE_DSL_ARCH=sm_120", "EXTRA_VLLM_ARGS=--tool-call-parser deepseek_v3")


def lifetime(compose: Compose, line: str) -> float:
    """By Docker's own record of the container's start and end."""
    compose.settings(line)
    result = compose("up", "--force-recreate", "demo", check=False)
    if not result.returncode or "demo: not started" not in result.stderr:
        sys.exit(f"{line} was not refused:\n{result.stdout}{result.stderr}")
    state = compose.container("demo")["State"]
    return (
        datetime.fromisoformat(state["FinishedAt"]) - datetime.fromisoformat(state["StartedAt"])
    ).total_seconds()


def main() -> int:
    ensure_image("demo", BASE_IMAGE)
    slowest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        compose = Compose(folder)
        try:
            for line in BREACHES:
                seconds = [lifetime(compose, line) for _ in range(RUNS)]
                print(f"{line:<50} median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")
                slowest = max(slowest, *seconds)
        finally:
            compose.down("--rmi=all")
    return int(slowest > MAX_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
