"""Full-size builds. Each needs about 20 GB of disk while it runs."""

import shutil
import subprocess
import zipfile

from sparkserve.image.build import BuildOptions, build_image
from sparkserve.image.lockfile import load_lock
from sparkserve.image.sources import sources_for
from sparkserve.image.targets import running_target
from sparkserve.image.wheelhouse import default_wheelhouse, fetch
from sparkserve.plan.paths import project_root
from tests.support.images import docker, file_hashes, image_name, local_base, run_in

LOCK = project_root() / "wheels.lock"
NVCC_WHEELS = tuple(
    f"nvidia_{part}-" for part in ("cuda_nvcc", "cuda_crt", "cuda_cccl", "cuda_runtime", "nvvm")
)


def test_two_builds_without_cache_install_the_same_bytes(docker_engine, tmp_path, monkeypatch):
    # A copy, so that an edit of the checkout between the builds does not count.
    from sparkserve.image import build

    files = {name: tmp_path / name for name in build.project_files()}
    for name, source in build.project_files().items():
        files[name].parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, files[name])
    monkeypatch.setattr(build, "project_files", lambda lock: files)

    builds = []
    for _ in range(2):
        with image_name() as name:
            builds.append(
                file_hashes(build_image(BuildOptions("demo", local_base(), name=name, no_cache=True)))
            )
        # The build's own network is always off. From here on, so is the host's search for wheels.
        monkeypatch.setenv("PIP_NO_INDEX", "1")
    first, second = builds
    print(f"{len(first)} files")
    assert len(first) > 50_000
    assert [path for path in first.keys() | second.keys() if first.get(path) != second.get(path)] == []


def stand_in_cuda(folder):
    """The lock's own nvcc, and a libcuda with the symbols that vLLM needs, which do nothing."""
    wheels = fetch(load_lock(LOCK), running_target(), default_wheelhouse(), sources_for(LOCK)).wheels
    for wheel in wheels:
        if wheel.name.startswith(NVCC_WHEELS):
            shutil.unpack_archive(wheel, folder, "zip")
        elif wheel.name.startswith("vllm-"):
            with zipfile.ZipFile(wheel) as archive:
                extension = archive.extract("vllm/_C_stable_libtorch.abi3.so", folder)
    cuda = folder / "nvidia" / "cu13"
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", "-j", extension], text=True).split()
    source = "".join(
        f"int {name}(void) {{ return 34; }}\n" for name in undefined if name[:2] == "cu" and name[2].isupper()
    )
    for library in (cuda / "lib64" / "stubs" / "libcuda.so", cuda / "compat" / "libcuda.so.1"):
        library.parent.mkdir(parents=True)
        compile_it = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
        subprocess.run(compile_it, input=source, text=True, check=True)
    subprocess.run(["chmod", "-R", "a+rx", cuda], check=True)
    return cuda


def test_the_spark_target_builds_on_a_stand_in_base(docker_engine, tmp_path):
    cuda = stand_in_cuda(tmp_path)
    with image_name() as base, image_name() as name:
        docker(
            "build", "--tag", base, "--file=-", cuda, input=f"FROM {local_base()}\nCOPY . /usr/local/cuda\n"
        )
        shutil.rmtree(tmp_path)
        image = build_image(BuildOptions("spark", base, name=name, apt_snapshot="none"))
        assert run_in(image, "echo $MAX_JOBS $CUTE_DSL_ARCH; command -v nvcc; command -v vllm").split() == [
            *("2", "sm_121a", "/usr/local/cuda/bin/nvcc", "/opt/venv/bin/vllm")
        ]
        recorded = run_in(image, "head -n 1 /opt/inventory/engine.jsonl")
        assert all(package in recorded for package in ("ninja-build", "librdmacm1", "ibverbs-providers"))
