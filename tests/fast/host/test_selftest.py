"""The self-test's verdict, its offer before a first download, and the compilation before the load."""

import io
import json
import sys

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.cli import selftest as command
from sparkserve.container import precompile
from sparkserve.protocol.selftest import Check, SelftestResult, read_result, write_result
from tests.support import planning
from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.serving import Cli

K2 = RECIPES["exl3"]


def result(**changes):
    check = Check(
        **{"name": "prefill", "tokens": 9, "error": 0.1, "tolerance": 0.2, "planted_error": 0.7} | changes
    )
    return SelftestResult(recipe=K2, fingerprint="f", started_at=0, slowest_request_seconds=1, checks=[check])


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"error": 0.3}, "too far from the oracle"),
        ({"error": float("nan")}, "too far from the oracle"),
        ({"planted_error": 0.15}, "a planted mistake would pass too"),
        ({"counted": ("accepted drafts", 0)}, "no accepted drafts"),
    ],
)
def test_a_stored_result_keeps_its_verdict(tmp_path, changes, fault):
    write_result(tmp_path, result(**changes))
    stored = read_result(tmp_path)
    assert (stored.checks[0].fault, stored.passed) == (fault, fault is None)


def test_a_recipe_without_one_is_refused_before_anything_is_built(tmp_path):
    cli = Cli(tmp_path)
    assert "[no-selftest]" in cli.run("selftest", f"--config={cli.env_file}", "qwen3-4b", status=1).stderr


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def offer(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path / "state"))

    def make(recipe, typed, outcome=None):
        """Returns what was said, and whether the test ran. Without `typed` there is no terminal."""
        ran, said = [], Terminal()
        monkeypatch.setattr(command, "_test", lambda *_: ran.append(True) or outcome)
        monkeypatch.setattr(sys, "stdin", Terminal(typed) if typed else io.StringIO())
        monkeypatch.setattr(sys, "stderr", said)
        launch = planning.plan(tmp_path, recipe, env=f"HF_HOME={tmp_path}/hf\n").accepted()
        command.offer(None, launch, native=False, may_ask=True)
        return said.getvalue(), bool(ran)

    return make


def test_run_offers_it_before_a_first_download_until_it_has_passed(offer, tmp_path):
    said, ran = offer(K2, None)
    assert f"sparkserve selftest {K2}" in said and not ran
    assert not offer(K2, "n\n")[1]
    assert offer(K2, "\n", result())[1]
    with pytest.raises(Refusal, match="nothing was downloaded"):
        offer(K2, "y\n", result(error=1))

    assert offer("qwen3-4b", "y\n") == ("", False)
    write_result(tmp_path / "state" / K2, result())
    assert offer(K2, "y\n") == ("", False)


def test_kernels_are_compiled_once_for_a_shape_and_a_failure_only_warns(tmp_path):
    program = tmp_path / "sparkserve_mods" / "precompile.py"  # in place of the one that needs a GPU
    program.parent.mkdir()
    (program.parent / "__init__.py").touch()
    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path), "MAX_JOBS": "3"}

    def compile_for(config, *flags):
        said = []
        (tmp_path / "config.json").write_text(json.dumps(config))
        return precompile.precompile(["vllm", "serve", "a/b", *flags], tmp_path, env, said.append), said

    config = real_config("exl3")
    program.write_text("raise SystemExit('nvcc died')")
    [warning], _ = compile_for(config)
    assert (warning.level, warning.code) == (
        "warning",
        "precompile-failed",
    ) and "nvcc died" in warning.message

    program.write_text("import sys; print(*sys.argv[1:])")
    findings, said = compile_for(config | {"num_hidden_layers": 4})
    assert not findings and said[1] == f"3 vllm serve {tmp_path}"
    assert compile_for(config) == compile_for({"model_type": "qwen3"}) == ([], [])
    assert compile_for(config, "--max-num-batched-tokens", "8192")[1]
