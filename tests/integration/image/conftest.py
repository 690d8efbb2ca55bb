import pytest

from tests.support.wheels import Commands, loopback_index


@pytest.fixture
def index(tmp_path):
    with loopback_index(tmp_path / "index") as server:
        yield server


@pytest.fixture
def commands(tmp_path, index):
    return Commands(tmp_path, index.url)
