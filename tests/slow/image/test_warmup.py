"""The warm-up against the locked FlashInfer and nvcc. It compiles for sm_121a and runs no kernel."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from sparkserve.container.caches import cache_variables
from sparkserve.container.warmup import warm_up
from sparkserve.plan.warmup import MODULES
from tests.support.stand_in_cuda import stand_in_cuda

pytestmark = pytest.mark.skipif(not find_spec("flashinfer"), reason="needs the engine's wheels")

DESCRIBE = """
import sys
from sparkserve.container.warmup import module_spec
for name in sys.argv[1:]:
    sources = module_spec(name).sources
    assert sources and all(source.is_file() for source in sources), name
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
    names = [*MODULES, "attention-128-fp8", "attention-256-bf16"]
    subprocess.run([sys.executable, "-c", DESCRIBE, *names], env=environ, check=True)


def test_flashinfer_loads_what_was_warmed_up_without_compiling(environ):
    def built():
        folder = Path(environ["FLASHINFER_WORKSPACE_BASE"])
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".o", ".so")}

    assert warm_up(["page"], environ) == []
    before = built()
    assert "page.so" in {path.name for path in before}
    first_use = "import flashinfer.page; flashinfer.page.get_page_module().append_paged_kv_cache"
    subprocess.run([sys.executable, "-c", first_use], env=environ, check=True)
    assert built() == before


def test_a_compiler_failure_only_warns(environ, tmp_path):
    broken = environ | {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "FLASHINFER_NVCC": "/bin/false"}
    [finding] = warm_up(["page"], broken)
    assert (finding.level, finding.code) == ("warning", "warmup-failed")
