"""What benchmarks/moe does without a GPU."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[4]
BENCHMARK = ROOT / "benchmarks" / "moe"
MEASURED = BENCHMARK / "h200.json"


@pytest.fixture
def importable(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    yield
    for source in BENCHMARK.glob("[a-z]*.py"):
        sys.modules.pop(source.stem, None)


@pytest.fixture
def run(importable, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moe", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(BENCHMARK / "__main__.py"), run_name="__main__")
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_docs_hold_the_measured_tables(run):
    status, out, _ = run("--load", MEASURED)
    _, *tables = out.strip().split("\n\n")
    shown = [table for table in tables if "skewed: rows" not in table]
    assert (status, len(tables), len(shown)) == (0, 13, 7)
    docs = (ROOT / "docs" / "evidence.md").read_text()
    assert [table for table in shown if table not in docs] == []


def test_a_wrong_result_fails_a_run_without_peers(run, tmp_path):
    data = json.loads(MEASURED.read_text())
    for result in data["results"]:
        result["peer_paths"] = {}
    data["results"][1]["ours"]["error"] = 0.02
    (tmp_path / "run.json").write_text(json.dumps(data))
    status, out, err = run("--load", tmp_path / "run.json")
    assert (status, err) == (1, "Our K2 kernels are 0.02 off at 6 rows\n")
    assert "**sparkserve**" in out and "Speed-up" not in out


def test_a_run_from_before_the_48_sm_rows_still_loads(run, tmp_path):
    data = json.loads(MEASURED.read_text())
    for result in data["results"]:
        del result["on_gb10_sms"], result["gb10_read_microseconds"]
    (tmp_path / "run.json").write_text(json.dumps(data))
    status, out, _ = run("--load", tmp_path / "run.json")
    assert status == 0 and "**sparkserve**" in out and "48 SMs" not in out


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": 2}'])
def test_another_file_is_refused(run, tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    status, out, err = run("--load", tmp_path / "other.json")
    assert (status, out) == (1, "")
    assert err.startswith(f"Cannot load {tmp_path / 'other.json'}: it")


def test_it_says_when_there_is_no_gpu(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = run()
    assert status == 1 and "sees no GPU" in err


def test_a_peer_is_unavailable_if_its_wheel_is_absent_or_altered(importable, tmp_path, monkeypatch):
    import wheels

    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(wheels.PeerUnavailable, match=r"put exllamav3-1\.6\.5-\*\.whl into"):
        wheels.unpacked("exllamav3", "1.6.5", tmp_path, tmp_path / "unpacked")
    (tmp_path / "exllamav3-1.6.5-py3-none-any.whl").write_text("altered")
    with pytest.raises(wheels.PeerUnavailable, match="not the published wheel"):
        wheels.unpacked("exllamav3", "1.6.5", tmp_path, tmp_path / "unpacked")
