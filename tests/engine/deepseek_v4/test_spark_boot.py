"""The headline recipe's whole start on a simulated Spark, with four layers of the real width."""

from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.deepseek_headers import expected_headers, write_hollow
from tests.support.simulated_spark import recipe_node
from tests.support.tiny_deepseek import save_tokenizer


def test_the_gpu_worker_loads_warms_up_and_captures_our_kernels(spark, tmp_path):
    shallow = {"num_hidden_layers": 4, "n_routed_experts": 16, "dspark_target_layer_ids": [1, 2, 3]}
    config = real_config("exl3") | shallow
    save_tokenizer(
        write_hollow(spark.snapshot(RECIPES["exl3"]), config, expected_headers("exl3", config)), 512
    )

    boot = spark.boot(recipe_node(RECIPES["exl3"], tmp_path, MAX_NUM_SEQS=2))

    captured = {name.split(".")[0] for name in boot.captured}
    assert captured >= {"moe", "deep_gemm", "flashinfer", "tilelang", "cutedsl", "triton"}
    assert any(name.startswith("moe.") for name in boot.launches.keys() - boot.captured.keys()), "prefill"
    assert any("DSpark" in name or "dspark" in name for name in boot.launches)
