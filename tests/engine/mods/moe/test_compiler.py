"""Every kernel compiles for a GB10 with the locked NVRTC, and fits it. Nothing here needs a GPU."""

import pytest

from sparkserve_mods.moe import compiler
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.program import Program
from tests.support import machine_code
from tests.support.machine_code import GB10

SMALL = Program(True, 4, 256, 256, 2)


@pytest.mark.parametrize("exl3", [True, False], ids=["exl3", "hybrid"])
def test_every_kernel_fits_a_gb10_and_prefill_works_while_its_weights_come(exl3, tmp_path):
    """A loop that waits for the next weights at once gives the right answer, a tenth more slowly."""
    machine_code.compile_to_fit(Program(exl3, 256, 4096, 2048, 6), tmp_path / "moe.cubin")
    loops = machine_code.step_loops(tmp_path / "moe.cubin")
    assert sorted(map(len, loops.values())) == [2, 2, 12, 12]
    for name, bodies in loops.items():
        assert min(map(machine_code.share_that_hides_loads, bodies)) >= 0.25, name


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


def test_an_edit_to_a_programs_own_sources_compiles_it_again(compiled, tmp_path):
    class Other(Program):
        def folders(self):
            return (tmp_path,)

    for text in ("// one", "// one", "// two"):
        (tmp_path / "other.cu").write_text(text)
        compiler.cached_cubin(Other(True, 4, 256, 256, 2), GB10)
    assert len(compiled) == 2
