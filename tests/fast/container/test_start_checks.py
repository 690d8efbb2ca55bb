from pathlib import Path

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.container import caches, lock_drift, warmup
from sparkserve.image.finish import write_build_info


def test_the_stamp_is_read_as_written(tmp_path):
    write_build_info(tmp_path, "abc-def", "abc")
    assert lock_drift.read_build_info(tmp_path) == lock_drift.BuildInfo("abc-def", "abc")
    assert lock_drift.read_build_info(tmp_path / "elsewhere") is lock_drift.NO_BUILD_INFO


def test_a_stamp_of_another_format_is_refused(tmp_path):
    write_build_info(tmp_path, "", "").write_text('{"format": 2}')
    with pytest.raises(Refusal, match="format 2"):
        lock_drift.read_build_info(tmp_path)


def test_moved_lost_and_added_packages_are_named(tmp_path):
    for name in ("Py_YAML-6.0.0", "torch-2.15.0", "b12x-1.5.1", "sparkserve_mods-0.1.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
    locked = {"py-yaml": "6.0", "torch": "2.14.0", "vllm": "0.35.0"}
    installed = lock_drift.installed_versions([str(tmp_path), str(tmp_path / "absent")])
    drift, extra = lock_drift.compare_versions(locked, installed, strict=True)
    assert (drift.level, extra.level) == ("error", "warning")
    assert drift.message.endswith(": torch is 2.15.0 instead of 2.14.0, vllm is missing instead of 0.35.0")
    assert extra.message.endswith(": b12x 1.5.1")
    assert lock_drift.compare_versions(locked, installed, strict=False)[0].level == "warning"


@pytest.mark.parametrize(
    ("environ", "level"),
    [({}, "error"), ({"ALLOW_LOCK_DRIFT": "0"}, "error"), ({"ALLOW_LOCK_DRIFT": "1"}, "warning")],
)
def test_drift_in_a_built_image_is_refused_unless_allowed(tmp_path, monkeypatch, environ, level):
    (tmp_path / "wheels.lock").write_text(f"pytest==0.1 --hash=sha256:{'0' * 64}\n")
    monkeypatch.setattr(lock_drift, "project_root", lambda: tmp_path)
    monkeypatch.setattr(lock_drift, "read_build_info", lambda: lock_drift.BuildInfo("abc-def", "abc"))
    [drift] = [found for found in lock_drift.check_versions(environ) if found.code == "lock-drift"]
    assert drift.level == level
    assert f"pytest is {pytest.__version__} instead of 0.1" in drift.message
    assert ("ALLOW_LOCK_DRIFT=1" in drift.fix) == (level == "error")


def test_caches_go_under_the_key_unless_the_user_chose_a_place(tmp_path):
    variables = caches.cache_variables(tmp_path, "key", {"TRITON_CACHE_DIR": "/mine"})
    assert "TRITON_CACHE_DIR" not in variables
    assert int(variables.pop("CUDA_CACHE_MAXSIZE")) == 2**32
    assert {
        "VLLM_CACHE_ROOT",
        "CUTE_DSL_CACHE_DIR",
        "CUDA_CACHE_PATH",
        "FLASHINFER_WORKSPACE_BASE",
    } < variables.keys()
    assert sorted(map(Path, variables.values())) == sorted((tmp_path / "key").iterdir())


def test_an_unusable_cache_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="cache-unwritable"):
        caches.cache_variables(tmp_path / "file", "key", {})


def test_downloaded_kernels_are_logged(tmp_path):
    environ, lines = caches.cache_variables(tmp_path, "key", {}), []
    folder = Path(environ["FLASHINFER_CUBIN_DIR"])
    (folder / "earlier.cubin").touch()
    stop = caches.watch_downloads(environ, lines.append)
    (folder / "gemm.cubin").touch()
    (folder / "gemm.cubin.lock").touch()
    stop()
    assert lines[0].startswith("1 kernel files from outside the lock")
    assert lines[1:] == [f"kernel downloaded at run time, outside the lock: {folder / 'gemm.cubin'}"]


def test_a_misspelt_warm_up_is_refused_before_anything_compiles():
    [finding] = warmup.warm_up(["attention-128-fp8", "sampeling"], {})
    assert "Did you mean sampling?" in finding.fix
