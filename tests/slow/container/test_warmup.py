"""The warm-up against the locked FlashInfer and nvcc. It compiles for sm_121a and runs no kernel."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import pytest

from sparkserve.container.caches import cache_variables
from sparkserve.container.warmup import warm_up
from sparkserve.recipes.warmup import MODULES
from tests.support.stand_in_cuda import stand_in_cuda

pytestmark = pytest.mark.skipif(not find_spec("flashinfer"), reason="needs the engine's wheels")

DESCRIBE = """
import sys
from sparkserve.container.warmup import module_spec
for name in sys.argv[1:]:
    sources = module_spec(name).sources
    assert sources and all(source.is_file() for source in sources), name
"""
FIRST_USE = """
from torch import bfloat16, float8_e4m3fn
from flashinfer.page import get_page_module
from flashinfer.xqa import get_xqa_module
get_page_module().append_paged_kv_cache
get_xqa_module(bfloat16, float8_e4m3fn, 64, 128, 4, False, bfloat16, 1)
"""
SLOW_COMPILER = """#!/bin/sh
echo 1 >>"$0.log"
sleep 2
while [ "$1" != -o ]; do shift; done
cc -c -x c /dev/null -o "$2"
echo -1 >>"$0.log"
"""


@pytest.fixture(scope="module")
def environ(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warmup")
    cuda = stand_in_cuda(folder / "cuda")
    engine_tools = Path(find_spec("flashinfer").origin).parents[4] / "bin"  # ninja
    yield {
        **os.environ,
        **cache_variables(folder / "compile", "key", {}),
        "CUDA_HOME": str(cuda),
        "PATH": f"{cuda}/bin:{engine_tools}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{cuda}/lib64",
        "FLASHINFER_CUDA_ARCH_LIST": "12.1a",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "MAX_JOBS": "2",
    }
    shutil.rmtree(folder)


def test_flashinfer_knows_every_name(environ):
    names = [*MODULES, "attention-128-fp8", "attention-256-bf16", "xqa-128-fp8-page64-group16-query4"]
    subprocess.run([sys.executable, "-c", DESCRIBE, *names], env=environ, check=True)


def test_flashinfer_loads_what_was_warmed_up_without_compiling(environ):
    def built():
        folder = Path(environ["FLASHINFER_WORKSPACE_BASE"])
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".o", ".so")}

    assert warm_up(["page", "xqa-128-fp8-page64-group4-query1"], environ) == []
    before = built()
    assert sum(path.suffix == ".so" for path in before) == 2
    subprocess.run([sys.executable, "-c", FIRST_USE], env=environ, check=True)
    assert built() == before


@pytest.mark.parametrize("jobs", [1, 5])
def test_the_modules_share_one_count_of_jobs(environ, tmp_path, capfd, jobs):
    """No module has more than three sources, so five jobs take several modules at once."""
    (nvcc := tmp_path / "nvcc").write_text(SLOW_COMPILER)
    nvcc.chmod(0o755)
    names = [f"xqa-128-fp8-page16-group{group}-query1" for group in (1, 2, 4)]
    own = {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "FLASHINFER_NVCC": str(nvcc), "MAX_JOBS": str(jobs)}
    assert warm_up(names, environ | own) == []
    changes = [int(line) for line in (tmp_path / "nvcc.log").read_text().split()]
    assert (changes.count(1), max(accumulate(changes))) == (9, jobs)
    progress = capfd.readouterr().err
    assert all(f"{name} ready after" in progress for name in names)


def test_a_compiler_failure_only_warns(environ, tmp_path):
    broken = environ | {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "FLASHINFER_NVCC": "/bin/false"}
    [finding] = warm_up(["page"], broken)
    assert (finding.level, finding.code) == ("warning", "warmup-failed")
