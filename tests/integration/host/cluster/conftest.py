import pytest

from tests.support.scripted_nodes import ScriptedNodes


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Makes scripted nodes of the given sparks, with this process as their head."""

    def make(sparks):
        nodes = ScriptedNodes(tmp_path, sparks)
        for name, value in nodes.env.items():
            monkeypatch.setenv(name, value)
        return nodes

    return make
