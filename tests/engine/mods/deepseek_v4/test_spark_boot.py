"""The headline recipe's whole start on a simulated Spark, with four layers of the real width."""

from tests.support.deepseek_configs import RECIPES
from tests.support.dry_boot import boot_recipe


def test_the_gpu_worker_loads_warms_up_and_captures_our_kernels(tmp_path):
    boot = boot_recipe(RECIPES["exl3"], tmp_path, prompt_limit=4097)

    captured = {name.split(".")[0] for name in boot.captured}
    assert captured >= {"moe", "deep_gemm", "flashinfer", "tilelang", "cutedsl", "triton", "vllm"}
    # A graph's launches are made twice, once to warm up. Any others are prefill's.
    assert boot.launches["moe.large_gate_up"] > 2 * boot.captured.get("moe.large_gate_up", 0)
    assert any("dspark" in name.lower() for name in boot.launches)
    assert "moe.dense_product_8" in boot.captured, "the drafter reads its 4-bit copies"
    assert boot.longest_prompt == 4097
