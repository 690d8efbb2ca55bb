"""The self-test of tiny checkpoints of rank slices and of mixed rates, with the real vLLM on the CPU."""

import subprocess
import sys

import pytest

from sparkserve.protocol.selftest import read_result
from sparkserve_mods.selftest.configs import KINDS
from tests.support.deepseek_configs import MIXED, PRUNED, cpu_recipe
from tests.support.serving import clean_environment


@pytest.mark.parametrize("kind", [PRUNED, MIXED])
def test_the_logprobs_match_transformers(kind, tmp_path):
    [repo] = [name for name in KINDS if KINDS[name] == kind]
    recipe = cpu_recipe("exl3", tmp_path / "unused")
    recipe.write_text(recipe.read_text().replace(str(tmp_path / "unused"), repo))
    env = clean_environment(SPARKSERVE_STATE=tmp_path, CUTE_DSL_ARCH="sm_121a")
    command = [sys.executable, "-P", "-m", "sparkserve", "entrypoint", "--selftest", recipe]
    log = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True).stderr

    result = read_result(tmp_path / recipe.stem)
    assert result and result.checks, log[-6000:]
    print(*result.checks, sep="\n")
    assert result.passed
