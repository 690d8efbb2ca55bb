"""The kernels' benchmark is reached where a recipe serves. Without a GPU it gets as far as saying so."""

import pytest

from sparkserve.host.kernel_benchmark import run_kernel_benchmark
from sparkserve.image.venv import ensure_engine_venv
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import host_environment, read_request
from sparkserve.probe.limits.kernels import read_kernel_run


@pytest.mark.parametrize("mode", ["native", "container"])
def test_it_starts_and_its_complaint_reaches_the_report(request, monkeypatch, tmp_path, mode):
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    launch = make_plan(read_request("demo", host_environment(), folder=tmp_path)).accepted()
    runtime = ensure_engine_venv() if mode == "native" else request.getfixturevalue("demo_image")
    run, [finding] = read_kernel_run(*run_kernel_benchmark(launch, runtime))
    assert run is None and "PyTorch sees no GPU" in finding.message
