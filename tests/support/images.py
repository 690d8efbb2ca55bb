"""Images of the tests' own, under names that nothing else uses."""

import subprocess
import uuid
from contextlib import contextmanager

from sparkserve.base.paths import project_root


def docker(*arguments, **options):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def local_base():
    script = project_root() / "scripts" / "make-base-image.sh"
    return subprocess.run([script], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def remove_images(name):
    if tags := docker("image", "ls", "--format={{.Repository}}:{{.Tag}}", name).split():
        docker("image", "rm", "--force", *(tag for tag in tags if not tag.endswith(":<none>")))


@contextmanager
def image_name():
    name = f"sparkserve-test-{uuid.uuid4().hex[:8]}"
    try:
        yield name
    finally:
        remove_images(name)


@contextmanager
def container_of(image):
    container = docker("run", "--detach", "--init", "--network=none", "--entrypoint=sleep", image, "infinity")
    try:
        yield container
    finally:
        docker("rm", "--force", container)


def run_in(image, script):
    return docker("run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", script)


def file_hashes(image, folders="/opt"):
    """By `sha256sum`, so that it does not rest on the code under test."""
    lines = run_in(image, f"find {folders} -type f -print0 | xargs -0 sha256sum").splitlines()
    return {line[66:]: line[:64] for line in lines}
