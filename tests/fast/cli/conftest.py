import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty home for the user's recipes, sources and settings, with a cache and a state of its own."""
    for name in ("CONFIG", "HOME", "STATE"):
        monkeypatch.setenv(f"SPARKSERVE_{name}", str(tmp_path / name.lower()))
    (tmp_path / "config").mkdir()
    monkeypatch.setattr("sparkserve.plan.request.working_folder", lambda: tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "config"
