"""Tiny models, quantized throughout in exllamav3's layout, served by the real vLLM on the CPU."""

from tests.support.exl3_serving import TOLERANCE, assert_matches_and_notices_mistakes, serve


def on_the_cpu(recipe):
    recipe |= {"device": "cpu", "mods": ["cpu-engine", *recipe["mods"]], "warmup": []}
    recipe["args"]["enforce-eager"] = True
    recipe["env"] = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    del recipe["settings"]["GPU_MEMORY_UTILIZATION"]
    return {}


def test_logprobs_match_the_dequantized_model_and_a_planted_mistake_does_not(tmp_path):
    served = serve("glm4_moe", tmp_path, "mul1", on_the_cpu)
    assert_matches_and_notices_mistakes(served)
    assert "Checked and loaded 22 dense EXL3 matrices and 2 layers of EXL3 experts" in served.log


def test_a_padded_model_is_served_whose_router_runs_inside_vllms_moe_layer(tmp_path):
    served = serve("qwen3_moe", tmp_path, "mcg", on_the_cpu, hidden_size=320, moe_intermediate_size=192)
    assert_matches_and_notices_mistakes(served)


def test_deepseek_v4_is_served_with_its_dense_layers_in_exl3_too(tmp_path):
    def with_its_flags(recipe):
        recipe["args"] |= {"kv-cache-dtype": "fp8", "block-size": 256}
        return on_the_cpu(recipe)

    served = serve("deepseek_v4", tmp_path, "mul1", with_its_flags)
    (mean, decoded), (planted, _) = served.errors(), served.errors("the experts' gate and up swapped")
    print(
        f"mean error {mean:.4f}, median in decode steps {decoded:.4f}; with a planted mistake {planted:.3f}"
    )
    assert max(mean, decoded) < TOLERANCE < planted
