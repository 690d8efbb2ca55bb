"""`report --pause-server` on the real launcher and supervisor. The Spark and its benchmark are stand-ins."""

import json
from functools import partial

import pytest

from sparkserve.cli.main import main
from sparkserve.host.doctor.checkup import full_checkup
from sparkserve.probe.report import QUICK
from tests.support.serving import ROOT, listens
from tests.support.tuning import tunable


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_server_is_down_for_the_benchmark_and_then_back(monkeypatch, capsys, tmp_path, interrupted):
    def benchmark(*_):
        if interrupted:
            raise KeyboardInterrupt
        return 0, (ROOT / "benchmarks/moe/h200.json").read_text(), ""

    spark = (ROOT / "tests/data/doctor/spark.txt").read_text()
    checkup = partial(full_checkup, runner=lambda *_: spark, load=False, paths=["~"])
    with tunable(tmp_path) as rig:
        rig.run()
        for name, value in rig.cli.env.items():
            monkeypatch.setenv(name, value)
        for name, stand_in in {
            "report.full_checkup": checkup,
            "report.FULL": QUICK,
            "report_limits._has_room": lambda: not listens(rig.port),
            "report_limits._engine": lambda _: (None, None),
            "report_limits.handle_endings": lambda detach: None,
            "report_limits.run_kernel_benchmark": benchmark,
        }.items():
            monkeypatch.setattr(f"sparkserve.cli.{name}", stand_in)
        status = main(["report", "--pause-server", "--json", f"--output={tmp_path}/report.md"])
        assert rig.boots == [2, 2] and rig.state.healthy
    document = json.loads(capsys.readouterr().out)
    assert (status == 130, document["kernels"] is None) == (interrupted, interrupted)
    assert document["skipped"][-1] == "the byte budget (the recipe states none)"
    assert "| prose" in (tmp_path / "report.md").read_text()
