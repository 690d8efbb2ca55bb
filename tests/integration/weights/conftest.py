import pytest
from urllib3.util import Retry

from sparkserve.weights import retry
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
    monkeypatch.setattr(retry, "POLICY", Retry(total=3))
    return {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": hub.url}
