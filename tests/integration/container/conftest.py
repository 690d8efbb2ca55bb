import pytest

from tests.support.supervised import Supervised


@pytest.fixture
def supervised(tmp_path):
    started = []

    def start(*args, name="node", **options):
        started.append(Supervised(tmp_path / name, *args, **options))
        return started[-1]

    yield start
    for node in started:
        node.close()
