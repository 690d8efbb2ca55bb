"""The doctor on Spark outputs that are rebuilt from published values; see the note in spark.txt."""

import json
import re
from pathlib import Path

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.host.checks import needs_of
from sparkserve.host.doctor.checkup import before_start, full_checkup
from sparkserve.host.doctor.drop_caches import drop_caches
from sparkserve.host.doctor.judge import Needs
from tests.support.planning import plan

IDLE_SPARK = (Path(__file__).parents[3] / "data" / "doctor" / "spark.txt").read_text()
GIB = 2**30
ABSENT = "exit 127"
CACHE = "path=/home/owner/.cache/huggingface/hub\n"


def spark(**changes):
    """A runner for the idle Spark with whole sections, or single lines of /proc/meminfo, replaced."""
    text = IDLE_SPARK
    for name, value in changes.items():
        if name[0].isupper():
            text, count = re.subn(rf"(?m)^{name}:.*", f"{name}: {value} kB", text)
        else:
            text, count = re.subn(rf"(?s)@@ {name}\n.*?(?=@@)", f"@@ {name}\n{value}\n", text)
        assert count == 1
    return lambda script, timeout: text


def verdict(needs, **changes):
    return [f"{each.level} {each.code}" for each in before_start(needs, {}, spark(**changes))]


def test_an_idle_spark_is_healthy_even_for_the_highest_share():
    assert verdict(Needs(port=8000, memory_share=0.93, disk=200 * GIB, rdma=True)) == []


def test_the_report_has_the_hardware_and_nothing_personal():
    report = full_checkup({}, runner=spark()).as_json()
    assert report["system"]["dgx_version"] == "7.4.0"
    assert report["memory"]["total"] == 127600524 * 1024
    assert report["gpus"][0] == {
        "name": "NVIDIA GB10",
        "driver": "580.126.09",
        "capability": "12.1",
        "memory_total": None,
        "memory_free": None,
    }
    assert not re.search("owner|private-host-name|dockerd", json.dumps(report))


DENIED = "Zugriff verweigert\nexit 1\n@@ docker_socket\ndenied"
NO_SSH_KEY = "user@spark: Permission denied (publickey).\nexit 1"
FAULTY_KERNEL = "kernel_name=Linux\nmachine=aarch64\nkernel=7.0.0-1019-nvidia"
DOWN = '{"ServerVersion":"","ServerErrors":["Cannot connect to the Docker daemon"]}\nexit 1'
STUCK = "sample: 2400, 9.0, 3\nsample: 630, 14.1, 96\nsample: 950, 15.0, 96"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch\nexit 18"
VLLM = {"gpu_processes": "4242, 80000, VLLM::EngineCore\nexit 0", "MemAvailable": 40174336}


@pytest.mark.parametrize(
    ("needs", "changes", "expected"),
    [
        (Needs(), {"gpus": "NVIDIA GB10, 575.57.08, 12.1, [N/A], [N/A]\nexit 0"}, ["error driver-too-old"]),
        (Needs(), {"gpus": MISMATCH}, ["error driver-mismatch"]),
        (Needs(), {"gpus": "exit 124"}, ["error no-gpu"]),
        (Needs(), {"gpus": ABSENT}, ["warning gpu-unchecked"]),
        (Needs(gpu=False), {"gpus": MISMATCH, "toolkit": ""}, []),
        (
            Needs(memory_share=0.9),
            {"gpus": "NVIDIA H100, 580.126.09, 9.0, 81559, 20000\nexit 0"},
            ["warning not-a-spark", "error memory-short"],
        ),
        (Needs(), {"docker": ABSENT}, ["error docker-missing"]),
        (Needs(), {"docker": DENIED}, ["error docker-denied"]),
        (Needs(), {"docker": DOWN}, ["error docker-down"]),
        (Needs(), {"docker": NO_SSH_KEY}, ["error docker-down"]),
        (Needs(container=False), {"docker": DOWN}, []),
        (Needs(), {"compose": "v2.9.0\nexit 0"}, ["error compose-too-old"]),
        (Needs(), {"compose": "2.29.7\nexit 0"}, ["error compose-too-old"]),
        (Needs(), {"compose": "2.30.0\nexit 0"}, []),
        (Needs(), {"compose": "'compose' is not a docker command.\nexit 1"}, ["error compose-missing"]),
        (Needs(compose=False), {"compose": "exit 1"}, []),
        (Needs(), {"buildx": "exit 1"}, ["warning buildx-missing"]),
        (Needs(), {"toolkit": ""}, ["error no-gpu-runtime"]),
        (Needs(), {"toolkit": "hook\ncdi\ncdi_only"}, ["warning gpu-runtime-cdi"]),
        (Needs(memory_share=0.85), VLLM, ["error memory-short"]),
        (Needs(memory_share=0.2), VLLM, ["warning memory-held"]),
        (Needs(memory_share=0.9465), {}, ["warning memory-tight"]),
        (Needs(memory_share=0.9465, other_image=True), {}, ["error memory-tight"]),
        (Needs(memory_share=0.93, other_image=True), {}, []),
        (Needs(gpu=False, memory=50 * GIB), VLLM, ["warning memory-short"]),
        (Needs(gpu=False, memory=500 * GIB), {}, ["error memory-short"]),
        (Needs(), {"MemTotal": 110 * 2**20}, ["warning memory-missing"]),
        (Needs(), {"MemTotal": 119 * 2**20}, []),
        (Needs(), {"meminfo": ""}, ["warning memory-unknown"]),
        (
            Needs(memory_share=0.2),
            {"MemFree": 3139656, "MemAvailable": 40174336, "Cached": 37694160},
            ["warning page-cache"],
        ),
        (
            Needs(),
            {"shared_memory": "900000\t/dev/shm/psm_a\n900000\t/dev/shm/psm_b"},
            ["warning shared-memory-left"],
        ),
        (Needs(rdma=True), {"CmaTotal": 0, "CmaFree": 9900000}, ["error kernel-breaks-rdma"]),
        (Needs(), {"CmaTotal": 0, "CmaFree": 9900000}, ["warning kernel-breaks-rdma"]),
        (Needs(rdma=True), {"system": FAULTY_KERNEL}, ["warning kernel-breaks-rdma"]),
        (Needs(rdma=True), {"system": f"{FAULTY_KERNEL}\nkho_off=yes"}, []),
        (Needs(), {"gpus": "NVIDIA JMJWOA-Generic-GPU, 580.142, 12.1, [N/A], [N/A]\nexit 0"}, []),
        (Needs(), {"gpus": "NVIDIA Other, 580.142, 12.1, 97887, 97000\nexit 0"}, ["warning not-a-spark"]),
        (Needs(), {"load": STUCK}, ["warning clocks-stuck"]),
        (Needs(), {"load": "sample: 208, [N/A], 0"}, ["warning clocks-unchecked"]),
        (Needs(), {"load": "skipped: python3 is not installed"}, ["warning clocks-unchecked"]),
        (Needs(disk=GIB), {"folder": f"{CACHE}free_kib=1000\nwritable=yes"}, ["error disk-full"]),
        (Needs(), {"folder": f"{CACHE}free_kib=1000\nwritable=yes"}, ["warning disk-low"]),
        (Needs(disk=GIB), {"folder": CACHE}, ["error cache-not-writable"]),
        (Needs(), {"folder": CACHE}, ["warning cache-not-writable"]),
        (Needs(), {"folder": f"{CACHE}writable=yes\nforeign=/home/owner/x"}, ["warning cache-ownership"]),
        (Needs(port=22), {}, ["error port-in-use"]),
        (Needs(port=53), {}, []),
        (Needs(port=53, bind_address="0.0.0.0"), {}, ["error port-in-use"]),
        (Needs(port=22), {"listeners": f"{'0' * 32}:0016"}, ["warning port-in-use"]),
    ],
)
def test_each_fault(needs, changes, expected):
    assert verdict(needs, **changes) == expected


def test_a_shortage_names_who_holds_the_memory_and_a_share_that_passes():
    (finding,) = before_start(Needs(memory_share=0.85), {}, spark(**VLLM))
    assert "VLLM::EngineCore (pid 4242, 78.1 GiB)" in finding.message
    share = float(re.search(r"GPU_MEMORY_UTILIZATION=(0\.\d+)", finding.fix)[1])
    assert verdict(Needs(memory_share=share), **VLLM) == ["warning memory-held"]


def test_the_share_proposed_for_a_cluster_allows_for_nccl():
    def proposed(rdma):
        (finding,) = before_start(Needs(memory_share=0.85, rdma=rdma), {}, spark(**VLLM))
        return re.search(r"GPU_MEMORY_UTILIZATION=(0\.\d+)", finding.fix)[1]

    assert (proposed(rdma=False), proposed(rdma=True)) == ("0.29", "0.24")


def test_a_busy_port_names_its_container_and_a_free_port():
    runner = spark(
        listeners="0100007F:1F40\n00000000:1F41", containers="chat 127.0.0.1:8000->8000/tcp\nexit 0"
    )
    (finding,) = before_start(Needs(port=8000), {}, runner)
    assert "container chat" in finding.message and "--port 8002" in finding.fix


def test_a_host_without_nvidia_hardware_passes_a_checkup_but_cannot_start_a_gpu_recipe():
    laptop = {"system": "kernel_name=Linux\nmachine=x86_64\nkernel=6.1", "gpus": ABSENT, "toolkit": ""}
    findings = full_checkup({}, runner=spark(**laptop)).findings
    assert [(each.level, each.code) for each in findings] == [("warning", "no-gpu")]
    assert "error no-gpu" in verdict(Needs(), **laptop)


def test_output_that_is_cut_short_is_refused():
    with pytest.raises(Refusal, match="stopped before its end"):
        before_start(Needs(), {}, lambda *_: IDLE_SPARK[:900])


def test_the_full_drop_asks_for_sudo_and_reports_a_failure(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    commands = []
    with pytest.raises(Refusal, match="exit status 1"):
        drop_caches(run=lambda command: commands.append(command) or 1)
    assert commands == [["sudo", "sh", "-c", "sync && echo 3 > /proc/sys/vm/drop_caches"]]


@pytest.mark.parametrize(("share", "expected"), [(None, []), ("0.9465", ["error memory-tight"])])
def test_the_216_expert_recipe_fits_an_idle_spark_and_its_authors_share_does_not(tmp_path, share, expected):
    settings = {"GPU_MEMORY_UTILIZATION": share, "ALLOW_HIGH_MEMORY": "1"} if share else {}
    launch = plan(tmp_path, "deepseek-v4-flash-exl3-216-community", e=settings).accepted()
    assert verdict(needs_of(launch)) == expected
