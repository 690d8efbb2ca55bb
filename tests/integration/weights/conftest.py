import pytest

from tests.support.checkpoints import checkpoint_files
from tests.support.mock_hub import MockHub


@pytest.fixture
def hub():
    with MockHub() as hub:
        hub.publish(checkpoint_files())
        yield hub


@pytest.fixture
def env(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_HOME", str(tmp_path / "sparkserve"))
    return {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": hub.url}
