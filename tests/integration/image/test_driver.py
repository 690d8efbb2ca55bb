"""A few lines of C stand in for the driver, so the real loading and the real search path are tested."""

import shutil
import subprocess

import pytest

from sparkserve.container.driver import check_driver

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def libcuda(folder, version, init=0):
    source = f"int cuInit(int flags) {{ return {init}; }}\n"
    source += f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}\n"
    folder.mkdir()
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)


def check(tmp_path, host, compat=None, init=0):
    libcuda(tmp_path / "host", host)
    if compat:
        libcuda(tmp_path / "compat", compat, init)
    return check_driver({"LD_LIBRARY_PATH": str(tmp_path / "host")}, tmp_path / "compat")


@pytest.mark.parametrize("host", [13020, 13030])
def test_a_new_driver_is_left_alone(tmp_path, host):
    driver = check(tmp_path, host, compat=13020)
    assert (driver.env, driver.findings) == ({}, ())


def test_an_older_driver_gets_forward_compatibility(tmp_path):
    driver = check(tmp_path, 13000, compat=13020)
    assert driver.env == {"LD_LIBRARY_PATH": f"{tmp_path}/compat:{tmp_path}/host"}
    assert driver.findings == ()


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
