"""A few lines of C stand in for the driver, so the real loading and the real search path are tested."""

import shutil

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.container.driver import check_driver, own_gpu_memory
from tests.support.scripted_driver import GIB, libcuda, set_free

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def check(tmp_path, host, compat=None, init=0, **options):
    libcuda(tmp_path / "host", host)
    if compat:
        libcuda(tmp_path / "compat", compat, init)
    return check_driver({"LD_LIBRARY_PATH": str(tmp_path / "host")}, tmp_path / "compat", **options)


@pytest.mark.parametrize("host", [13020, 13030])
def test_a_new_driver_is_left_alone(tmp_path, host):
    driver = check(tmp_path, host, compat=13020)
    assert (driver.env, driver.findings) == ({}, ())
    assert driver.summary.endswith(f"from {tmp_path}/host/libcuda.so.1")


def test_an_older_driver_gets_forward_compatibility(tmp_path):
    driver = check(tmp_path, 13000, compat=13020)
    assert driver.env == {"LD_LIBRARY_PATH": f"{tmp_path}/compat:{tmp_path}/host"}
    assert driver.findings == ()
    assert f"13.2, from {tmp_path}/compat/libcuda.so.1, by forward compatibility" in driver.summary


@pytest.mark.parametrize(
    ("compat", "init", "cause"),
    [
        (None, 0, "no forward-compatibility libraries"),
        (13010, 0, "reach only 13.1"),
        (13020, 804, "CUDA error 804"),
    ],
)
def test_a_driver_that_stays_too_old_is_refused(tmp_path, compat, init, cause):
    driver = check(tmp_path, 13000, compat, init)
    [finding] = driver.findings
    assert (finding.code, driver.env) == ("driver-too-old", {})
    assert "offers CUDA 13.0" in finding.message
    assert cause in finding.message


def test_a_driver_that_cannot_be_loaded_is_refused(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    [finding] = check_driver({"LD_LIBRARY_PATH": str(tmp_path)}).findings
    assert finding.code == "no-gpu-driver"


@pytest.mark.parametrize(("compat", "init"), [(None, 0), (13020, 804)])
def test_a_recipe_without_ptx_goes_on_with_the_hosts_driver(tmp_path, compat, init):
    driver = check(tmp_path, 13000, compat, init, needs_ptx=False)
    assert ([(each.level, each.code) for each in driver.findings], driver.env) == (
        [("warning", "driver-old")],
        {},
    )
    assert driver.summary == f"CUDA driver API 13.0, from {tmp_path}/host/libcuda.so.1"


def test_a_recipe_without_ptx_still_needs_cuda_13(tmp_path):
    [finding] = check(tmp_path, 12090, needs_ptx=False).findings
    assert (finding.level, finding.code) == ("error", "driver-too-old")
    assert "offers CUDA 12.9, vLLM needs 13.0" in finding.message


@pytest.mark.parametrize("version", [13000, 13020])
def test_a_driver_that_does_not_initialise_is_refused(tmp_path, version):
    env = libcuda(tmp_path / "a host", version, init=100)
    [finding] = check_driver(env, tmp_path / "compat", needs_ptx=False).findings
    assert (finding.level, finding.code) == ("error", "no-gpu-driver")
    assert "a host/libcuda.so.1 cannot start: it sees no GPU" in finding.message


def test_the_driver_tells_whose_memory_the_gpu_uses(tmp_path):
    assert own_gpu_memory(libcuda(tmp_path / "unified")) is None
    env = libcuda(tmp_path / "discrete", own_gib=80)
    for free in (30, 0):
        set_free(tmp_path / "discrete", free)
        assert own_gpu_memory(env) == (free * GIB, 80 * GIB)
    with pytest.raises(Refusal, match="CUDA error 999"):
        own_gpu_memory(libcuda(tmp_path / "broken", init=999))
