"""What a node needs of memory, and what follows from how much is free."""

import json
from pathlib import Path

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.container.footprint import node_weights
from sparkserve.container.supervisor import admission, memory
from sparkserve.container.supervisor.admission import GIB, Supply, admit, judge
from sparkserve.container.supervisor.job import Job
from sparkserve.plan.launch import flag_value
from sparkserve.protocol.spec import NodeSpec
from sparkserve.settings.supervision import Supervision
from tests.support import planning
from tests.support.checkpoints import safetensors_bytes

SHARE = "--gpu-memory-utilization"
K2 = "deepseek-v4-flash-exl3-k2"


def job(*flags, **options):
    argv = ["vllm", "serve", "org/model", SHARE, "0.9", *flags]
    return Job(recipe="r", argv=argv, env={}, state_dir=Path(), **{"memory_check": "fit", **options})


def spark(free):
    return Supply(round(free * GIB), 120 * GIB, unified=True)


@pytest.mark.parametrize(
    ("free", "options", "share"),
    [
        (115, {}, "0.9"),
        (97, {}, "0.75"),
        (103, {"nodes": 2}, "0.75"),
        (97, {"tunables": Supervision(host_reserve_gib=10)}, "0.7"),
    ],
)
def test_the_share_leaves_the_host_its_reserve(free, options, share):
    verdict = judge(job(**options), 60 * GIB, spark(free))
    assert flag_value(verdict.argv, SHARE) == share
    assert (verdict.finding and verdict.finding.code) == (None if share == "0.9" else "share-lowered")


def test_a_refusal_gives_the_figures():
    assert judge(job(), 78 * GIB, spark(87)).finding.level == "warning"
    finding = judge(job(), 78 * GIB, spark(86.5)).finding
    assert finding.message.endswith(
        "86.5 GiB of the host's 120.0 GiB is free, and this node needs 87.0 GiB "
        "(weights 78.0 GiB + vLLM's overhead 5.0 GiB + the host's reserve 4.0 GiB)"
    )
    assert (finding.level, finding.fix[:14]) == ("error", "Free 512.0 MiB")
    assert judge(job(), 115 * GIB, spark(118)).finding.fix.startswith("Use more nodes")


def test_a_given_kv_cache_counts_and_claims_no_more_than_it_needs():
    fixed, gpu = job("--kv-cache-memory-bytes", "8G"), Supply(21 * GIB, 80 * GIB, unified=False)
    verdict = judge(fixed, 10 * GIB, gpu)
    assert (flag_value(verdict.argv, SHARE), verdict.finding) == ("0.25", None)
    assert "KV cache 8.0 GiB" in judge(fixed, 11 * GIB, gpu).finding.message


@pytest.mark.parametrize(
    ("readings", "after_a_boot", "share"),
    [
        ([20] * 10 + [50] * 10 + [100, 116], True, "0.9"),
        ([20] * 11 + [116], True, None),
        ([20, 20, 60, 60, 97, 97, 97], False, "0.75"),
        ([20, 20, 20, 116], False, None),
    ],
)
def test_memory_that_is_coming_back_is_waited_for(monkeypatch, readings, after_a_boot, share):
    supplies = map(spark, readings)
    monkeypatch.setattr(admission, "measure", lambda env: next(supplies))

    def boot():
        return admit(job(), 60 * GIB, print, after_a_boot=after_a_boot, wait=lambda seconds: None)

    if share:
        assert flag_value(boot(), SHARE) == share
    else:
        with pytest.raises(Refusal, match=r"20\.0 GiB of"):
            boot()


@pytest.mark.parametrize(("cma_total", "free"), [(16, 100), (0, 90)])
def test_stranded_cma_is_not_free(monkeypatch, tmp_path, cma_total, free):
    gib = {"MemTotal": 120, "MemAvailable": 100, "CmaTotal": cma_total, "CmaFree": 10}
    (tmp_path / "meminfo").write_text("".join(f"{name}: {size << 20} kB\n" for name, size in gib.items()))
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    assert memory.host_memory() == (free * GIB, 120 * GIB)


def order_of(folder, recipe, **options):
    launch = planning.plan(folder, recipe, assume_nodes=True, **options).launch
    return NodeSpec.of(launch, launch.nodes[-1])


def weights(folder, recipe, **options):
    return node_weights(order_of(folder, recipe, **options), {"HF_HUB_CACHE": str(folder / "hub")})


@pytest.mark.parametrize(
    ("recipe", "gb"),
    [(K2, 84), (f"{K2}-2x", 42), ("deepseek-v4.1-flash-4x", 77), ("minimax-m3-eagle3-2x", 106.3)],
)
def test_before_the_download_the_recipe_gives_the_size(tmp_path, recipe, gb):
    assert weights(tmp_path, recipe) == round(gb * 1e9)


def test_a_drafter_that_is_not_used_does_not_count(tmp_path):
    recipe = "format: 1\nmodel: {repo: a/model, size_gb: 10}\ndrafter: {repo: a/drafter, size_gb: 2}\n"
    assert weights(tmp_path, recipe) == 10 * 10**9
    assert weights(tmp_path, "format: 1\nmodel: {repo: a/model}\n") is None


@pytest.mark.parametrize(("drafted", "size"), [("5", 1300), ("0", 1000)])
def test_a_local_folder_is_measured(tmp_path, drafted, size):
    (tmp_path / "model.safetensors").write_bytes(safetensors_bytes({"layers.0.w": 1000, "mtp.0.w": 300}))
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(5000))
    assert weights(tmp_path, K2, e={"MODEL_PATH": str(tmp_path), "DSPARK_TOKENS": drafted}) == size


@pytest.mark.parametrize(("recipe", "needs_ptx"), [(K2, False), ("qwen3-4b", True)])
def test_needs_ptx_travels_where_an_older_image_ignores_it(tmp_path, recipe, needs_ptx):
    text = order_of(tmp_path, recipe).encode()
    assert NodeSpec.decode(text).recipe.needs_ptx is needs_ptx
    assert "needs_ptx" not in json.loads(text)["recipe"] and json.loads(text)["supervision"] == {}


def test_the_new_settings_change_a_servers_identity_only_when_set(tmp_path):
    def identity(**settings):
        order = order_of(tmp_path, "qwen3-4b", e=settings)
        return order.model_copy(update={"argv": ("vllm",), "variables": ()}).identity({})

    assert identity().startswith("7a93c4469db9af4e")  # what an image without these settings records
    assert identity(HOST_RESERVE_GIB="6") != identity() == identity(BOOT_TIMEOUT="5400")
