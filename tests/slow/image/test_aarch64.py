"""The Spark's own wheels, on any machine. It needs about 15 GB of disk while it runs."""

import os
import platform
import shutil
import subprocess
import sys
import time

import pytest

from sparkserve.base.files import link_or_copy
from sparkserve.base.paths import project_root
from sparkserve.container.lock_drift import installed_versions
from sparkserve.image.steps.bytecode import compile_folders
from sparkserve.lock.indexes import PipSettings, sources_for
from sparkserve.lock.lockfile import load_lock
from sparkserve.lock.targets import GLIBC_MINOR, Target, running_target
from sparkserve.lock.uv import run_uv
from sparkserve.lock.wheelhouse import default_wheelhouse, fetch

LOCK = project_root() / "wheels.lock"
ELF_AARCH64 = (183).to_bytes(2, "little")
IMPORTS = """
import platform, torch, vllm, vllm.entrypoints.cli.serve
print(platform.machine(), vllm.__version__, torch.ones(2).sum().item())
"""


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheelhouse")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def site(tmp_path):
    yield tmp_path / "site"
    shutil.rmtree(tmp_path)


def install(target, wheelhouse, site):
    lock = load_lock(LOCK)
    for wheel in default_wheelhouse().glob("*-any.whl"):
        if not (wheelhouse / wheel.name).exists():
            link_or_copy(wheel, wheelhouse / wheel.name)
    fetch(lock, target, wheelhouse, sources_for(LOCK))
    arguments = [
        *(
            "pip",
            "install",
            f"--requirement={LOCK}",
            "--require-hashes",
            "--no-deps",
            "--no-index",
            "--offline",
        ),
        *(f"--target={site}", f"--cache-dir={site.with_name('cache')}", f"--python={sys.executable}"),
        f"--python-version={target.python}",
        f"--python-platform=aarch64-manylinux_2_{GLIBC_MINOR}",
    ]
    run_uv(arguments, PipSettings(find_links=(str(wheelhouse),)), code="test", task="install", fix="")
    assert installed_versions([str(site)]) == {pin.name: pin.version for pin in lock.pins_for(target)}


def test_the_sparks_wheels_install_into_a_folder(wheelhouse, site):
    install(Target("aarch64", "3.12"), wheelhouse, site)
    libraries = [*site.glob("vllm/*.so"), *site.glob("torch/lib/*.so"), *site.glob("nvidia/nccl/lib/*.so*")]
    assert len(libraries) > 10
    for library in libraries:
        with library.open("rb") as file:
            assert file.read(20)[18:] == ELF_AARCH64, library


def unpack_packages(folder, architecture, *packages):
    """From this machine's apt sources, with state of its own: nothing is installed or registered here."""
    state = folder / f"apt-{architecture}"
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True)
    (state / "status").touch()
    settings = {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
    settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=False)  # one unreachable source need not matter
    subprocess.run(
        [*apt, "install", "--download-only", "--no-install-recommends", "-y", *packages], check=True
    )
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / architecture], check=True)
    return folder / architecture


def describe_processor(root):
    """torch reads these files, and crashes on the host's x86-64 ones. qemu looks under `root` first."""
    fields = "CPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x4\nCPU part: 0xd0c\nCPU revision: 1"
    cores = range(os.cpu_count())
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(
        "".join(f"processor: {core}\nFeatures: fp asimd\n{fields}\n\n" for core in cores)
    )
    for core in cores:
        midr = root / f"sys/devices/system/cpu/cpu{core}/regs/identification/midr_el1"
        midr.parent.mkdir(parents=True)
        midr.write_text("0x00000000414fd0c1\n")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("apt-get"), reason="needs x86-64 and apt"
)
def test_vllm_imports_under_qemu(wheelhouse, site):
    root = unpack_packages(site.parent, "arm64", "python3", "libstdc++6", "libgomp1", "libnuma1")
    qemu = unpack_packages(site.parent, "amd64", "qemu-user-static") / "usr/bin/qemu-aarch64-static"
    describe_processor(root)
    python = (root / "usr/bin/python3").resolve()
    target = Target("aarch64", python.name.removeprefix("python"))
    install(target, wheelhouse, site)
    if target.python == running_target().python:
        # Bytecode is the same on every processor, and compiling it under emulation is slow.
        compile_folders([site / "vllm", site / "torch", root / "usr/lib"])

    began = time.monotonic()
    done = subprocess.run(
        [qemu, "-cpu", "neoverse-n1", "-L", root, python, "-s", "-c", IMPORTS],
        env={
            "PYTHONPATH": str(site),
            "PYTHONHOME": str(root / "usr"),
            "HOME": str(site.parent),
            "VLLM_TARGET_DEVICE": "cpu",
        },
        capture_output=True,
        text=True,
        timeout=20 * 60,
    )
    print(f"{target}: {time.monotonic() - began:.0f} s\n{done.stdout}{done.stderr[-3000:]}")
    assert done.stdout.split()[-3:] == ["aarch64", "0.36.0", "2.0"]
