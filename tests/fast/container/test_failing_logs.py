"""Failing logs of each kind. All are model-written around public reports."""

import gzip
import io
import json
import re
from pathlib import Path

import pytest

from sparkserve.cli.main import main
from sparkserve.container.diagnosis.explain import Diagnoser, explain
from sparkserve.container.diagnosis.lines import MAX_LINE, bounded_lines

INPUTS = Path(__file__).parents[2] / "data" / "failing-inputs"
_, *_PARTS = re.split(r"(?m)^== (.+)\n", (INPUTS.parent / "log-shapes.txt").read_text())
KINDS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
PREFIXES = [
    "rank 1 | ",
    "[vLLM] ",
    "vllm-1  | 2026-01-02T03:04:{n:02}.000000000Z ",
    "Jan 02 03:04:{n:02} spark-1 docker[812]: ",
    "[pod/vllm-0/server] ",
    "2026-01-02 03:04:{n:02},120 - launcher - INFO - ",
    "engine says ",
]
API = "(APIServer pid=1) "
CORE = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
STARTED = API + "INFO:     Application startup complete."
FRAMES = [
    "Traceback (most recent call last):",
    '  File "a.py", line 1, in f',
    '    raise OSError("Error: x")',
]
DEAD = API + "ERROR 01-02 03:04:05 [a.py:1] x.EngineDeadError: EngineCore encountered an issue."
WAITING = (
    "(EngineCore pid=7) INFO 01-02 03:04:05 [a.py:1] No available shared memory broadcast block found in 60"
)


def answer(status):
    return f'{API}INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" {status}'


def raised(*lines, by=CORE):
    return [by + line for line in [*FRAMES, *lines]]


def lines_of(case):
    return (INPUTS / case / "vllm.log").read_text().splitlines()


@pytest.mark.parametrize("case", sorted(log.parent.name for log in INPUTS.glob("*/vllm.log")))
def test_no_prefix_wrapping_or_block_size_changes_the_verdict(case):
    lines = lines_of(case)
    for prefix in PREFIXES:
        assert explain(prefix.format(n=n) + line for n, line in enumerate(lines)) == explain(lines), prefix
    assert explain(json.dumps({"log": f"{line}\n"}) for line in lines) == explain(lines)
    diagnoser = Diagnoser()
    for line in lines:
        diagnoser.feed(line + "\n")
    assert diagnoser.findings() == explain(lines)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_an_unknown_error_and_our_own_verdict_are_found_behind_a_prefix(prefix):
    log = raised("a.b.Unsupported: 2 problems", "  first", "  second", by="")
    (finding,) = explain(prefix.format(n=n) + line for n, line in enumerate(log))
    assert finding.message == "the first error was a.b.Unsupported: 2 problems first second"
    assert explain([prefix.format(n=0) + "[sparkserve] error: it hung [hang]"])[0].code == "hang"


@pytest.mark.parametrize("prefix", [*PREFIXES, "    "])
def test_a_lone_error_is_found_behind_a_label(prefix):
    assert explain([prefix.format(n=0) + "KeyError: 'a'"])[0].message == "the first error was KeyError: 'a'"


CAUSED = ["", "The above exception was the direct cause of the following exception:", ""]
HANDLED = ["", "During handling of the above exception, another exception occurred:", ""]


@pytest.mark.parametrize(
    ("code", "phrase", "log"),
    [
        ("exception", "abort in native code: bad_alloc", [STARTED, DEAD, "  what():  bad_alloc"]),
        (
            "exception",
            "was KeyError: 1",
            [
                STARTED,
                *raised("ValueError: no", by=API),
                CORE + "EngineCore encountered a fatal error.",
                *raised("KeyError: 1"),
            ],
        ),
        ("engine-died", "no error", [STARTED, *raised("ValueError: no", by=API), answer(500), DEAD]),
        (
            "exception",
            "KeyError: 1",
            [STARTED, CORE + "WorkerProc hit an exception.", *raised("KeyError: 1"), answer(200), DEAD],
        ),
        (
            "exception",
            "Value error, 3 is odd",
            raised(
                "x.ValidationError: 1 validation error for VllmConfig",
                "  Value error, 3 is odd [type=value_error, input_value=A]",
            ),
        ),
        (
            "exception",
            "was RuntimeError: real",
            raised("AssertionError", *CAUSED, *FRAMES, "RuntimeError: real"),
        ),
        (
            "exception",
            "KeyError: 1 (which led to OSError: 2)",
            raised("KeyError: 1", *CAUSED, *FRAMES, "OSError: 2"),
        ),
        ("exception", "KeyError: 1", raised("KeyError: 1", *HANDLED, *FRAMES, "RuntimeError: cancelled")),
        (
            "exception",
            "KeyError: 1",
            [
                "  + Exception Group Traceback (most recent call last):",
                "  | ExceptionGroup: 1 error",
                "    | KeyError: 1",
            ],
        ),
        (
            "exception",
            '... ValueError("no such type")',
            raised("triton.CompilationError: at 30:4:", *["    x = y"] * 30, 'ValueError("no such type")'),
        ),
        ("library-mismatch", "named vllm", ["/usr/bin/python3: No module named vllm"]),
        (
            "exception",
            "KeyError: 1",
            [json.dumps({"message": "x", "exc_info": "\n".join(raised("KeyError: 1", by=""))})],
        ),
        ("exception", "was StopIteration", raised("StopIteration")),
        (
            "kernel-build-failed",
            "sm_121a",
            raised(
                "x.PTXASError: PTXAS error",
                "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'",
            ),
        ),
        (
            "kernel-build-failed",
            "undefined",
            raised("RuntimeError: Ninja build failed.", '/a/b.cu(12): error: identifier "x" is undefined'),
        ),
        (
            "compiler-killed",
            "memory",
            raised(
                "RuntimeError: Ninja build failed.",
                "c++: fatal error: Killed signal terminated program cc1plus",
            ),
        ),
        (
            "gpu-fault",
            "illegal memory",
            ["[rank3]:[E a.cpp:1] terminated with exception: CUDA error: an illegal memory access"],
        ),
        ("gpu-fault", "not permitted", raised("RuntimeError: Triton Error [CUDA]: operation not permitted")),
        (
            "gpu-fault",
            "CUBLAS_STATUS",
            raised("RuntimeError: CUDA error: CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasCreate`"),
        ),
        ("exception", "not permitted", raised("OSError: mlock: operation not permitted")),
        (
            "collective-timeout",
            "ALLREDUCE",
            ["[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)", DEAD],
        ),
        (
            "no-kernel-image",
            "this GPU",
            raised("RuntimeError: CUDA error: no kernel image is available for execution on the device"),
        ),
        (
            "cuda-init",
            "could not start",
            raised("RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu."),
        ),
        ("library-mismatch", "_ZN3c10", raised("ImportError: /a/_C.abi3.so: undefined symbol: _ZN3c10")),
        (
            "memory-profiling",
            "changed",
            raised("AssertionError: Error in memory profiling. Initial free memory 80 GiB"),
        ),
        (
            "oom-kill",
            "earlyoom",
            ['earlyoom[9]: sending SIGTERM to process 7 uid 1000 "VLLM::EngineCor": badness 900'],
        ),
        ("engine-died", "the boot failed", [CORE + "EngineCore failed to start."]),
        ("log-cut-short", "inside a traceback", raised()),
        (
            "exception",
            "KeyError",
            ["rank 0 | " + DEAD, "rank 1 | KeyError: 1", "rank 2 | [sparkserve] Phase: starting vLLM"],
        ),
    ],
)
def test_other_logs_of_each_kind(code, phrase, log):
    (finding,) = explain(log)
    assert finding.code == code
    assert phrase in finding.message


@pytest.mark.parametrize(("expected", "log"), KINDS.items(), ids=KINDS)
def test_the_shapes_of_docker_ray_systemd_and_the_kernel(expected, log):
    level, code, phrase = expected.split(" ", 2)
    for prefix in ("", "vllm-1  | "):
        found = explain(prefix + line for line in log.splitlines())
        if code == "none":
            assert found == []
        else:
            assert [(each.level, each.code) for each in found] == [(level, code)], found
            assert phrase in found[0].message


@pytest.mark.parametrize(
    "log",
    [
        [STARTED, *raised("ValueError: too long", by=API), answer(400)],
        [STARTED, *raised("ValueError: bad grammar"), answer(500), answer(200)],
        [WAITING] * 6 + [STARTED],
        [WAITING] * 6 + ["Capturing CUDA graphs: 10%"],
        [
            API
            + "INFO 01-02 03:04:05 [a.py:1] Received request 1: prompt: 'KeyError: x, Using network Socket'"
        ],
        ["[vLLM] WARNING: no plugin: ImportError: x", "a.py:1: UserWarning: ignoring: KeyError: 1"],
        ["[rank0]:W0102 03:04:05.000000 7 torch/a.py:1] " + line for line in [*FRAMES, "KeyError: 1"]],
        ["Exception ignored in: <function A.__del__>", *raised("AttributeError: gone", by="")],
        [STARTED, *raised("KeyboardInterrupt", by=API)],
    ],
)
def test_what_a_server_survives_is_no_finding(log):
    assert explain(log) == []


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_that_is_not_utf8_text_is_refused(saved, tmp_path, capsys):
    (log := tmp_path / "vllm.log").write_bytes(saved("torch.OutOfMemoryError: CUDA out of memory.\n"))
    assert main(["logs", "--explain", str(log)]) == 1
    assert "is not UTF-8 text [log-not-text]" in capsys.readouterr().err


def test_an_empty_file_is_not_called_healthy(tmp_path, capsys):
    (log := tmp_path / "vllm.log").touch()
    assert main(["logs", "--explain", str(log)]) == 1
    assert "is empty [no-log]" in capsys.readouterr().err


def test_only_the_start_of_a_long_line_is_kept():
    log = io.StringIO("x" * 3_000_000 + "\nKeyError: 1\n" + "y" * 3_000_000)
    assert list(bounded_lines(log)) == ["x" * MAX_LINE, "KeyError: 1\n", "y" * MAX_LINE]
