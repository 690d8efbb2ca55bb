"""What `scripts/test.sh` may do to a machine, and which skips CI accepts."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.serving import ROOT

# A machine with Docker, without ping, and with or without the base image. Nothing is run as root.
MACHINE = """
set -euo pipefail
root=. && . scripts/test-tools.sh
docker() { [ "$1" != image ] || $HAS_BASE; }
is_installed() { [ "$1" != iputils-ping ]; }
apt-get() { exit 9; }
as_root() { echo "as root: $*" >&2; }
plan_container_tools "$YES"
ensure_container_tools
env | grep -o '^SPARKSERVE_TEST_SKIP_[A-Z]*' || true
"""


def set_up(*, yes=False, has_base=False, typed=None):
    env = {"PATH": os.environ["PATH"], "YES": str(yes).lower(), "HAS_BASE": str(has_base).lower()}
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(f"{typed}\n".encode())
        source = subprocess.DEVNULL if typed is None else stdin
        done = subprocess.run(
            ["bash", "-c", MACHINE],
            cwd=ROOT,
            env=env,
            stdin=source,
            capture_output=True,
            text=True,
            timeout=30,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("consent", [{"yes": True}, {"typed": "y"}])
def test_with_consent_everything_is_installed(consent):
    output = set_up(**consent)
    assert "--no-install-recommends iputils-ping" in output
    assert "as root: ./scripts/make-base-image.sh" in output
    assert "SKIP" not in output


@pytest.mark.parametrize("typed", [None, "", "n"])
@pytest.mark.parametrize(("has_base", "skipped"), [(False, "DOCKER"), (True, "NODES")])
def test_without_consent_root_is_not_used_and_the_skip_is_announced(typed, has_base, skipped):
    output = set_up(typed=typed, has_base=has_base)
    assert "as root:" not in output
    assert "Skipping these changes" in output
    assert f"SPARKSERVE_TEST_SKIP_{skipped}" in output
    assert ("no terminal" in output) == (typed is None)


SKIPPING = """
import pytest
def test_docker(docker_engine): ...
@pytest.mark.public_recipes
@pytest.mark.skipif(True, reason="no recipes")
def test_recipes(): ...
def test_other(): pytest.skip("optional")
"""


@pytest.mark.parametrize(("ci", "status", "summary"), [("", 0, "3 skipped"), ("true", 1, "2 errors")])
def test_ci_fails_a_skipped_docker_or_public_recipe_test(tmp_path, ci, status, summary):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    env = os.environ | {"CI": ci, "SPARKSERVE_TEST_SKIP_DOCKER": "declined", "PYTHONPATH": str(ROOT)}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, summary in done.stdout) == (status, True), done.stdout
