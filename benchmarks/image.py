"""How long a rebuild takes after an edit of a recipe or of code, and `image verify` beside `sha256sum`.

    python benchmarks/image.py [--base IMAGE] [--runs 3]

It builds the demo image if need be. The edits are made in a copy of the project, under an image name of its
own, which is removed afterwards. Run it on the Docker host, where it can see the container's processes.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from sparkserve.base.paths import project_root
from sparkserve.image import docker, tags
from sparkserve.image.build import BuildOptions, build_image
from sparkserve.image.fingerprint import project_files

SPARKSERVE = (sys.executable, "-m", "sparkserve")
SHA256SUM = "find /opt/venv /opt/sparkserve -type f -print0 | xargs -0 sha256sum >/dev/null"


def resident(roots: Sequence[psutil.Process]) -> int:
    total = 0
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    total += process.memory_info().rss
    return total


def measure(
    command: Sequence[str], also: Sequence[psutil.Process] = (), env: dict[str, str] | None = None
) -> tuple[float, int]:
    """Seconds, and the peak of the resident bytes of all its processes and those under `also`."""
    with tempfile.TemporaryFile() as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=log, env=env)
        while process.poll() is None:
            peak = max(peak, resident([process, *also]))
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode(errors='replace')}")
    return time.perf_counter() - began, peak


def show(title: str, seconds: Sequence[float], more: str = "") -> None:
    spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
    print(f"{title}: {statistics.median(seconds):.1f} s ({spread}){more}", flush=True)


def rebuild(image: str, base: str | None, runs: int) -> None:
    name = f"sparkserve-benchmark-{uuid.uuid4().hex[:8]}"
    engine = docker.labels(tags.require_image(image))[tags.ENGINE_LABEL]
    command = [*SPARKSERVE, "image", "build", "demo", "--name", name, *(["--base", base] if base else [])]
    with tempfile.TemporaryDirectory() as folder:
        for file, source in project_files().items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, Path(folder, file))
        shutil.copytree(project_root() / "recipes", Path(folder, "recipes"))
        env = os.environ | {"PYTHONPATH": f"{folder}/entrypoint"}
        seconds: dict[str, list[float]] = {"entrypoint/sparkserve/__main__.py": [], "recipes/demo.yaml": []}
        docker.run("tag", engine, f"{name}:{engine.partition(':')[2]}")
        try:
            for _ in range(runs):
                for file, times in seconds.items():
                    with Path(folder, file).open("a") as edited:
                        print(f"# {uuid.uuid4()}", file=edited)
                    times.append(measure(command, env=env)[0])
        finally:
            built = docker.run("image", "ls", "--format={{.Repository}}:{{.Tag}}", name).split()
            docker.run("image", "rm", *built)
    if sum(map(tags.is_fingerprinted, built)) != runs:
        sys.exit("each edit of code should lead to one new image, and a recipe's to none")
    for file, times in seconds.items():
        show(f"rebuild after an edit of {file}", times)


def verify(image: str, runs: int) -> None:
    idle = ("run", "--detach", "--init", "--network=none", "--entrypoint=sleep", image, "infinity")
    container = docker.run(*idle).strip()
    try:
        first = psutil.Process(int(docker.run("inspect", "--format={{.State.Pid}}", container)))
        inside = first.parents()[:1]  # `docker exec` starts its processes beside the first one
        theirs = ["docker", "exec", container, "sh", "-c", SHA256SUM]
        ours = [*SPARKSERVE, "image", "verify", "--as-built", container]
        measure(ours)  # both then start from the same page cache
        pairs = [(measure(theirs, inside), measure(ours, inside)) for _ in range(runs)]
    finally:
        docker.run("rm", "--force", container)
    show("sha256sum", [plain[0] for plain, _ in pairs])
    peak = max(full[1] for _, full in pairs)
    show("image verify", [full[0] for _, full in pairs], f", at most {peak / 1e6:.0f} MB, host and container")


def start_check(image: str) -> None:
    script = (
        "import time; from sparkserve.container.lock_drift import check_versions; "
        "began = time.perf_counter(); "
        "assert not check_versions({}); print(time.perf_counter() - began)"
    )
    seconds = float(docker.run(*docker.LOOK_INSIDE, "--entrypoint=python", image, "-c", script))
    print(f"version check at start: {seconds * 1000:.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="the demo's base image (default: the Dockerfile's)")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    image = build_image(BuildOptions("demo", args.base))
    start_check(image)
    rebuild(image, args.base, args.runs)
    verify(image, args.runs)


if __name__ == "__main__":
    main()
