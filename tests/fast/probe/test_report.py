"""A report's verdict, and the parts that only a Spark has. The kernels' timings are an H100's."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparkserve.cli import report_limits
from sparkserve.host.servers import Server
from sparkserve.probe.examiner import Skipped
from sparkserve.probe.limits.budget import against_budget
from sparkserve.probe.limits.kernels import read_kernel_run
from sparkserve.probe.report import Report
from sparkserve.probe.results import load
from sparkserve.probe.smoke import Outcome, Smoke
from sparkserve.protocol.record import Record
from tests.support.measurements import benchmark
from tests.support.planning import plan
from tests.support.serving import ROOT

K2 = "deepseek-v4-flash-exl3-k2"
KERNELS = (ROOT / "benchmarks/moe/h200.json").read_text()


def report(*statuses):
    outcomes = [Outcome("check", status, "") for status in statuses]
    return Report({"format": 1}, Smoke("m", outcomes, False), benchmark(), [])


def record(folder, recipe=K2, **settings):
    launch = plan(folder, recipe, e=settings).accepted()
    node = launch.nodes[0]
    return Record.model_construct(recipe=launch.recipe, argv=node.argv, env=node.env, nodes=())


def decoding(speed, tokens_a_step=None, acceptance=None):
    measured = benchmark([speed])
    drafts = {"spec_acceptance_length": tokens_a_step, "spec_acceptance_rate": acceptance}
    result = measured.results[0].model_copy(update=drafts)
    results = [result, result.model_copy(update={"concurrency": 4})]
    return measured.model_copy(update={"results": results})


@pytest.mark.parametrize(
    ("made", "verdict"),
    [
        (report("passed"), "Everything passed."),
        (
            report("passed", "skipped"),
            "Nothing failed, but not everything was checked. Skipped: 1 of 2 smoke checks.",
        ),
        (
            report("passed").without("a", "b"),
            "Nothing failed, but not everything was checked. Skipped: a (b).",
        ),
        (report("failed", "skipped"), "Not everything passed. Skipped: 1 of 2 smoke checks."),
    ],
)
def test_everything_passed_only_if_nothing_was_skipped(made, verdict):
    assert made.markdown().split("\n\n")[1] == verdict


def test_speed_is_set_against_the_bytes_of_a_step(tmp_path):
    [step] = (budget := against_budget(decoding(52.5, 4.2), record(tmp_path), None)).steps
    assert (step.limit_tok_s, round(step.share, 2)) == (pytest.approx(4.2 * 227 / 14.7), 0.81)
    assert not list(budget.findings()) and "another GB10" in budget.markdown()

    [cut] = against_budget(decoding(26, 1.8, acceptance=0.4), record(tmp_path), None).steps
    assert cut.step_gb == pytest.approx(11.2 + 3.5 / 4)  # two tokens were verified in a step

    plain = against_budget(decoding(10), record(tmp_path, DSPARK_TOKENS="0"), 188)
    assert plain.steps[0].limit_tok_s == pytest.approx(20) and "this machine" in plain.markdown()
    assert "at most 50%" in next(plain.findings()).message


@pytest.mark.parametrize(
    ("options", "tokens_a_step", "reason"),
    [
        ({"DSPARK_TOKENS": "3"}, 2, "number of drafted"),
        ({"DENSE_BITS": "6"}, 2, "its own DENSE_BITS"),
        ({"MODEL_PATH": "/other"}, 2, "its own weights"),
        ({"recipe": "demo"}, None, "states none"),
        ({}, None, "tokens a step"),
    ],
)
def test_a_budget_that_does_not_apply_is_not_used(tmp_path, options, tokens_a_step, reason):
    with pytest.raises(Skipped, match=reason):
        against_budget(decoding(50, tokens_a_step), record(tmp_path, **options), None)


def test_the_kernels_results_are_kept_whole_and_a_failure_has_its_cause():
    run, findings = read_kernel_run(0, KERNELS, "")
    assert (run.model_dump(), findings) == (json.loads(KERNELS), [])
    assert "| K2, uniform     | 39 (22%)" in run.markdown()
    run, [wrong] = read_kernel_run(1, KERNELS, "EXL3, 1 rows\nOur EXL3 kernels are 0.3 off")
    assert run and "0.3 off" in wrong.message
    assert read_kernel_run(0, "", "")[1][0].code == "kernel-benchmark-failed"


@pytest.mark.parametrize(
    ("room", "may_pause", "events"),
    [(True, True, ["run"]), (False, False, []), (False, True, ["borrow", "stop", "run", "give back"])],
)
def test_the_server_is_paused_only_on_request_and_need(monkeypatch, tmp_path, room, may_pause, events):
    seen, server = [], Server(K2, tmp_path, True, None, record(tmp_path), ())

    @contextmanager
    def borrowing(*_, **__):
        seen.append("borrow")
        yield
        seen.append("give back")

    def memory():
        return SimpleNamespace(available=(100 if room or "stop" in seen else 10) * 2**30)

    for name, stand_in in {
        "psutil.virtual_memory": memory,
        "servers.look_up": lambda _: server,
        "_engine": lambda _: (None, None),
        "handle_endings": lambda detach: None,
        "borrowing": borrowing,
        "stop_server": lambda _: (seen.append("stop"), []),
        "run_kernel_benchmark": lambda *_: seen.append("run") or (0, KERNELS, ""),
    }.items():
        monkeypatch.setattr(f"{report_limits.__name__}.{name}", stand_in)
    made = report_limits.with_kernels(
        replace(report("passed"), bench=decoding(50, 4)), K2, may_pause=may_pause
    )
    text = (made := report_limits.with_budget(made, server)).markdown()
    assert seen == events and "## Byte budget" in text
    assert ("## Kernels" in text, made.budget.read_measured_here) == (bool(events),) * 2
    assert ("--pause-server" in made.verdict) == (not events)
    (tmp_path / "report.md").write_text(text)
    assert load(tmp_path / "report.md") == made.bench


@pytest.mark.parametrize("name", ["bench.json", "report.md"])
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-16", "\r\n"), ("utf-8-sig", " \r")])
def test_the_first_releases_results_open(tmp_path, name, encoding, ending):
    text = Path(ROOT, "tests/data/first-release-results", name).read_text()
    (tmp_path / name).write_bytes(text.replace("\n", ending).encode(encoding))
    [result] = load(tmp_path / name).results
    assert (result.workload, result.requests) == ("prose", 2) and result.decode_tok_s > 0
