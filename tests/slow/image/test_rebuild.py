"""Full-size builds. Each needs about 20 GB of disk while it runs."""

import shutil

from sparkserve.image import build
from sparkserve.image.build import BuildOptions, build_image
from sparkserve.image.verify import verify
from sparkserve.lock.wheelhouse import default_wheelhouse
from tests.support.images import docker, file_hashes, image_name, local_base, run_in
from tests.support.stand_in_cuda import stand_in_cuda


def test_two_builds_without_cache_install_the_same_bytes(docker_engine, tmp_path, monkeypatch):
    # A copy, so that an edit of the checkout between the builds does not count.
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


def test_the_spark_target_builds_on_a_stand_in_base(docker_engine, tmp_path):
    cuda = stand_in_cuda(tmp_path / "cuda")
    with image_name() as base, image_name() as name:
        docker(
            "build", "--tag", base, "--file=-", cuda, input=f"FROM {local_base()}\nCOPY . /usr/local/cuda\n"
        )
        shutil.rmtree(cuda)
        image = build_image(BuildOptions("spark", base, name=name, apt_snapshot="none"))
        assert run_in(image, "echo $MAX_JOBS $CUTE_DSL_ARCH; command -v nvcc; command -v vllm").split() == [
            *("2", "sm_121a", "/usr/local/cuda/bin/nvcc", "/opt/venv/bin/vllm")
        ]
        recorded = run_in(image, "head -n 1 /opt/inventory/engine.jsonl")
        assert all(package in recorded for package in ("ninja-build", "librdmacm1", "ibverbs-providers"))
        verdict = verify(image, None, default_wheelhouse())
        assert (verdict.differences, verdict.findings) == ([], [])
