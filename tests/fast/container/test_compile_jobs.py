"""How many compilers run before the load, and what the warm-up says when it cannot run any."""

import os
from types import SimpleNamespace

import pytest

from sparkserve.base.paths import project_root
from sparkserve.container.compile_jobs import JOBS_BESIDE_WEIGHTS, compile_jobs
from sparkserve.container.warmup import warm_up

GIB = 2**30


@pytest.mark.parametrize(
    ("free_gib", "environ", "jobs"),
    [
        (116, {}, 20),
        (116, {"MAX_JOBS": "2"}, 20),
        (21, {}, 4),
        (3, {}, 1),
        (116, {"MAX_JOBS": "1"}, 1),
        (21, {"MAX_JOBS": "8"}, 8),
    ],
)
def test_cores_and_memory_decide_unless_the_user_has(monkeypatch, free_gib, environ, jobs):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_gib * GIB))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(20)))
    assert compile_jobs(4 * GIB, environ) == jobs


def test_the_images_count_is_not_taken_for_the_users():
    assert f"MAX_JOBS={JOBS_BESIDE_WEIGHTS} " in (project_root() / "Dockerfile").read_text()


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_a_bad_count_is_named(count):
    [finding] = warm_up(["sampling"], {"MAX_JOBS": count})
    assert finding.level == "error" and f"MAX_JOBS={count}" in finding.message


def test_without_flashinfer_there_is_one_warning_and_no_other_output(tmp_path, capfd):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['flashinfer'] = None\n")
    [finding] = warm_up(["sampling", "sparse-mla"], {**os.environ, "PYTHONPATH": str(tmp_path)})
    assert (finding.level, finding.code) == ("warning", "warmup-skipped")
    assert "FlashInfer is not installed" in finding.message
    assert capfd.readouterr() == ("", "")
