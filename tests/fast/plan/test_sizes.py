import pytest

from tests.support.planning import codes, command, only, plan


def recipe(size=10, share=None, more=""):
    settings = f"settings: {{GPU_MEMORY_UTILIZATION: {share}}}\n" if share else ""
    return f"format: 1\nmodel: {{repo: a/b, size_gb: {size}}}\n{settings}{more}"


def test_a_gpu_always_gets_a_memory_share(tmp_path):
    assert "--gpu-memory-utilization 0.7" in command(plan(tmp_path, recipe()))
    assert "--gpu-memory-utilization" not in command(plan(tmp_path, "demo"))


@pytest.mark.parametrize("value", ["85", "0", "-0.5", "nan", "inf"])
def test_a_share_outside_0_to_1_is_refused(tmp_path, value):
    text = only(plan(tmp_path, e={"GPU_MEMORY_UTILIZATION": value}), "bad-memory-share")
    assert ("GPU_MEMORY_UTILIZATION=0.85" in text) == (value == "85")


def test_the_share_cannot_be_unset(tmp_path):
    assert "bad-memory-share" in codes(plan(tmp_path, after=["--gpu-memory-utilization", "None"]))


@pytest.mark.parametrize(
    ("own", "user", "level"),
    [
        (0.8, {"GPU_MEMORY_UTILIZATION": "0.93"}, "error"),
        (0.8, {"GPU_MEMORY_UTILIZATION": "0.93", "ALLOW_HIGH_MEMORY": "1"}, "warning"),
        (0.94, {}, "warning"),
        (0.94, {"GPU_MEMORY_UTILIZATION": "0.93"}, "warning"),
        (0.94, {"GPU_MEMORY_UTILIZATION": "0.95"}, "error"),
    ],
)
def test_a_high_share(tmp_path, own, user, level):
    assert "freezes" in only(plan(tmp_path, recipe(share=own), e=user), "high-memory", level)


def test_a_high_share_after_the_dashes_is_refused_too(tmp_path):
    assert not plan(tmp_path, after=["--gpu-mem", "0.99"]).ok
    assert plan(tmp_path, after=["--gpu-mem", "0.92"]).ok


def test_parallel_sizes_need_nodes(tmp_path):
    result = plan(tmp_path, after=["-tp=2", "-pp", "2"], e={"CLUSTER_NODES": "a,b"})
    assert "needs 4 nodes with one GPU each, and 2 are given" in only(result, "too-few-nodes")


def test_each_rank_gets_its_place(tmp_path):
    result = plan(tmp_path, e={"CLUSTER_NODES": "me@head:22, worker,spare", "TENSOR_PARALLEL_SIZE": "2"})
    only(result, "spare-nodes", "warning")
    assert command(result, 0).endswith("--nnodes 2 --node-rank 0 --master-addr head --master-port 29501")
    assert command(result, 1).endswith("--node-rank 1 --master-addr head --master-port 29501 --headless")


def test_solo_ignores_the_node_list(tmp_path):
    result = plan(tmp_path, env="CLUSTER_NODES=a,b", solo=True)
    assert (result.findings, len(result.launch.nodes)) == ((), 1)


def test_weights_that_cannot_fit_show_the_arithmetic(tmp_path):
    text = only(plan(tmp_path, recipe(167, 0.85)), "weights-do-not-fit")
    assert "155.5 GiB / 1 node = 155.5 GiB on each" in text
    assert "0.85 x 121.69 GiB = 103.4 GiB" in text
    assert plan(tmp_path, recipe(167, 0.85), e={"CLUSTER_NODES": "a,b", "TENSOR_PARALLEL_SIZE": "2"}).ok


def test_a_share_that_is_too_low_names_one_that_fits(tmp_path):
    assert "GPU_MEMORY_UTILIZATION=0.68" in only(plan(tmp_path, recipe(84, 0.5)), "weights-do-not-fit")


def test_weights_that_a_mod_keeps_on_disk_do_not_count(tmp_path):
    text = "format: 1\nmodel: {repo: a/b, size_gb: 150, on_disk_gb: {cpu-engine: 100}}\n"
    assert "Add cpu-engine" in only(plan(tmp_path, text), "weights-do-not-fit")
    assert plan(tmp_path, text + "mods: [cpu-engine]\n").ok


def test_nor_does_a_table_that_vllm_reads_from_disk(tmp_path):
    text = "format: 1\nmodel: {repo: a/b, size_gb: 150, on_disk_gb: {disk_offload: 100}}\n"
    assert "Add disk_offload to --engram-config" in only(plan(tmp_path, text), "weights-do-not-fit")
    assert plan(tmp_path, text + "args: {engram-config: {disk_offload: true}}\n").ok
    assert not plan(tmp_path, text + "args: {engram-config: {disk_offload: false}}\n").ok
