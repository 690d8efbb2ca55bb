"""The memory guard and the hang rule, at their default settings and with a clock of our own."""

import re
from pathlib import Path

import pytest

from sparkserve.container.supervisor import memory
from sparkserve.container.supervisor.hang import Silence, judge
from sparkserve.container.supervisor.memory import MemoryGuard, for_share
from sparkserve.settings.supervision import Supervision


def trips(readings, **settings):
    """The seconds at which the guard acts, given one reading in MiB for each second."""
    guard = MemoryGuard(Supervision(**settings), iter(readings).__next__)
    return [second for second in range(len(readings)) if guard.check(second)]


def test_the_guard_acts_only_on_a_sustained_shortage():
    assert trips([4000, 500, 400, 300, 200]) == [4]
    assert trips([100, 100, 100, 600, 100, 100, 100, 600]) == []
    assert trips([512] * 60) == []
    assert trips([0] * 60, MEMORY_GUARD_MIB=0) == []


@pytest.mark.parametrize(
    ("share", "settings", "floor"),
    [
        (0.94, {}, (512, 3)),
        (0.92, {}, (2048, 1)),
        (0.7, {"MEMORY_GUARD_SECONDS": 5}, (2048, 5)),
        (0.7, {"MEMORY_GUARD_MIB": 1000}, (1000, 3)),
        (0.7, {"MEMORY_GUARD_MIB": 0}, (0, 3)),
        (0.7, {"HOST_RESERVE_GIB": 2}, (1024, 1)),
        (0.7, {"HOST_RESERVE_GIB": 0}, (512, 1)),
    ],
)
def test_the_guard_acts_earlier_where_the_share_leaves_room(share, settings, floor):
    chosen = for_share(Supervision(**settings), share)
    assert (chosen.memory_guard_mib, chosen.memory_guard_seconds) == floor


@pytest.mark.parametrize(("cma_total", "expected"), [(0, 1000), (3000, 3000)])
def test_the_guard_does_not_count_memory_that_a_faulty_kernel_strands(
    tmp_path, monkeypatch, cma_total, expected
):
    mib = {"MemTotal": 120_000, "MemAvailable": 3000, "CmaTotal": cma_total, "CmaFree": 2000}
    (tmp_path / "meminfo").write_text("".join(f"{name}: {size << 10} kB\n" for name, size in mib.items()))
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    assert memory.available_mib() == expected


@pytest.mark.parametrize(
    ("silence", "hung"),
    [
        pytest.param(Silence(step=300, compiler=9999, token=300), False, id="five-minute-step"),
        pytest.param(Silence(step=10, compiler=9999, token=1800), False, id="half-hour-chunked-prefill"),
        pytest.param(Silence(step=1800, compiler=1, token=1800), False, id="late-compile"),
        pytest.param(Silence(1700, 9999, 1700, late_compile=1700), False, id="compile-inside-a-worker"),
        pytest.param(Silence(1801, 9999, 1801, late_compile=1801), True, id="deadlock-after-a-compile"),
        pytest.param(Silence(step=601, compiler=9999, token=601), True, id="deadlock"),
        pytest.param(Silence(step=1, compiler=9999, token=3601), True, id="livelock"),
        pytest.param(Silence(step=3601, compiler=1, token=3601), True, id="endless-compile"),
    ],
)
def test_slow_is_told_from_hung(silence, hung):
    assert bool(judge(silence, Supervision().hang_timeout)) == hung


def test_the_manual_gives_every_setting_with_its_default():
    manual = (Path(__file__).parents[3] / "docs/supervisor.md").read_text()
    documented = {
        name: float(value) for name, value in re.findall(r"^\| `([A-Z_]+)` \| (\d+) ", manual, re.M)
    }
    assert documented == Supervision().model_dump(by_alias=True)
