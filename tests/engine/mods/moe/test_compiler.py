"""Every kernel compiles for a GB10 with the locked NVRTC, and fits it. Nothing here needs a GPU."""

import re
import subprocess

import pytest
import triton

from sparkserve_mods.moe import compiler
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.program import THREADS, Program

GB10 = "sm_121"
SHARED_BYTES = 99 * 1024
REGISTERS = 64 * 1024
SMALL = Program(True, 4, 256, 256, 2)


def resources(cubin):
    """For each kernel, what `cuobjdump` says that it uses."""
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for name, line in re.findall(r"Function (\w+):\n(.*)", listing)
    }


@pytest.mark.parametrize("exl3", [True, False], ids=["exl3", "hybrid"])
def test_every_kernel_fits_a_gb10(exl3, tmp_path):
    program, cubin = Program(exl3, 256, 4096, 2048, 6), tmp_path / "moe.cubin"
    cubin.write_bytes(compiler.compile_cubin(program, GB10))
    assert f"-arch {GB10} ".encode() in cubin.read_bytes()
    used, dynamic = resources(cubin), program.dynamic_shared_bytes()
    assert used.keys() == dynamic.keys()
    for name, kernel in used.items():
        assert kernel["SHARED"] + dynamic[name] <= SHARED_BYTES, name
        assert kernel["REG"] * THREADS <= REGISTERS, name
        assert kernel["STACK"] <= 128, f"{name} spills registers"


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(
        KernelError, match=r"(?s)cannot compile the MoE kernels for sm_999:.*gpu-architecture"
    ):
        compiler.compile_cubin(SMALL, "sm_999")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """What was compiled, by a stand-in for NVRTC, into an empty cache."""
    calls = []

    def compile_cubin(program, architecture):
        calls.append((program, architecture))
        return repr(calls[-1]).encode()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_cubin", compile_cubin)
    return calls


def test_the_cache_tells_programs_and_gpus_apart(compiled):
    wanted = [(SMALL, GB10), (SMALL, "sm_90"), (Program(True, 4, 256, 512, 2), GB10)]
    for key in 2 * wanted:
        assert compiler.cached_cubin(*key) == repr(key).encode()
    assert compiled == wanted


def test_an_edited_source_is_compiled_again(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    for text in ("// one", "// two"):
        (tmp_path / "layout.cuh").write_text(text)
        compiler.cached_cubin(SMALL, GB10)
    assert len(compiled) == 2


def test_a_damaged_entry_is_replaced(compiled, tmp_path, caplog):
    cubin = compiler.cached_cubin(SMALL, GB10)
    (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.cached_cubin(SMALL, GB10) == compiler.cached_cubin(SMALL, GB10) == cubin
    assert len(compiled) == 2
    assert "is damaged" in caplog.text


def test_a_cache_that_cannot_be_written_only_warns(compiled, tmp_path, caplog):
    (tmp_path / "cache").write_text("not a folder")
    assert compiler.cached_cubin(SMALL, GB10) == repr((SMALL, GB10)).encode()
    assert "cannot be cached" in caplog.text
