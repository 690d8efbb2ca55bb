import pytest


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Empty caches and settings, and a Hub that may not be asked."""
    for name in ("SPARKSERVE_CONFIG", "SPARKSERVE_HOME", "SPARKSERVE_STATE", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("sparkserve.plan.request.working_folder", lambda: tmp_path)
    monkeypatch.chdir(tmp_path)
