import os
import signal
import subprocess

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.serving import BASE_IMAGE, ROOT, Cli  # noqa: E402


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests would read the user's own settings there, and write theirs.
    os.environ.pop("SPARKSERVE_CONFIG", None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, fail a Docker or public-recipe test that skips: it would look as if it had passed."""
    report = yield
    required = "docker_engine" in item.fixturenames or item.get_closest_marker("public_recipes")
    if report.skipped and required and os.environ.get("CI", "").lower() in ("true", "1"):
        report.outcome = "failed"
        report.longrepr = f"This test may not skip in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def docker_engine():
    """Skips where no engine answers. Where one does, anything else that is missing fails the test."""
    if reason := os.environ.get("SPARKSERVE_TEST_SKIP_DOCKER"):
        pytest.skip(reason)
    try:
        answer = subprocess.run(["docker", "version"], capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        pytest.skip("the docker command is not installed")
    if answer.returncode:
        pytest.skip(f"no Docker engine answers: {answer.stderr.strip()}")


@pytest.fixture(scope="session")
def base_image(docker_engine):
    subprocess.run([ROOT / "scripts/make-base-image.sh", BASE_IMAGE], check=True)
    return BASE_IMAGE


@pytest.fixture(scope="session")
def demo_image(base_image):
    from sparkserve.image.build import ensure_image

    return ensure_image("demo", base_image)


@pytest.fixture
def owner(docker_engine, tmp_path):
    from tests.support.image_owner import image_owner

    with image_owner(tmp_path) as owner:
        yield owner


@pytest.fixture(scope="session")
def demo_start(tmp_path_factory):
    """One real demo server for the engine tests, started as on a machine without a Docker engine."""
    folder = tmp_path_factory.mktemp("demo")
    cli = Cli(folder, DOCKER_HOST=f"unix://{folder}/no-engine.sock")
    with cli.serving("demo", "--solo") as start:
        yield start


@pytest.fixture(scope="session")
def demo_server(demo_start):
    return demo_start.url
