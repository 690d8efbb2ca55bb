"""A fresh copy of the project, and the ways in which a user starts or installs it."""

import json
import shutil
import subprocess
import uuid
from pathlib import Path

from sparkserve.image.build import engine_image
from tests.support.serving import BASE_IMAGE, BOOT_PATIENCE, ROOT, clean_environment


def copy_checkout(folder):
    """What a clone would hold once the working tree is committed."""
    names = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    for name in filter(None, names.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def build_wheel(checkout, folder):
    from uv import find_uv_bin

    subprocess.run(
        [find_uv_bin(), "build", "--quiet", "--wheel", f"--out-dir={folder}", checkout], check=True
    )
    (wheel,) = Path(folder).glob("sparkserve-*.whl")
    return wheel


class Compose:
    """Plain `docker compose` in a fresh copy. The demo's installed wheels stand in for both engine stages."""

    def __init__(self, folder):
        self.checkout = copy_checkout(Path(folder, "checkout"))
        engine = engine_image("demo", BASE_IMAGE)
        assert engine, "build the demo image first: scripts/sparkserve image build"
        self.env = clean_environment(
            COMPOSE_PROJECT_NAME=f"sparkserve-test-{uuid.uuid4().hex[:8]}",
            SPARKSERVE_STATE=Path(folder, "state"),
            DEMO_BASE_IMAGE=BASE_IMAGE,
            SPARK_BASE_IMAGE=BASE_IMAGE,
            DEMO_ENGINE_IMAGE=engine,
            SPARK_ENGINE_IMAGE=engine,
        )

    def settings(self, text):
        (self.checkout / ".env").write_bytes(text.encode())

    def __call__(self, *words, check=True, **env):
        result = subprocess.run(
            ["docker", "compose", *words],
            cwd=self.checkout,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=BOOT_PATIENCE,
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def container(self, service):
        name = self("ps", "--all", "--quiet", service).stdout.strip()
        return json.loads(subprocess.check_output(["docker", "container", "inspect", name]))[0]

    def down(self, *options):
        (self.checkout / ".env").unlink(missing_ok=True)
        self("--profile=demo", "down", *options)
