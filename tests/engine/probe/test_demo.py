"""smoke and bench against the real engine."""

from sparkserve.probe.smoke import CHECKS
from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.serving import Cli


def test_the_demo_passes_the_checks_that_its_recipe_promises(demo_server, tmp_path):
    promised = load_recipe(catalogue()["demo"]).recipe.capabilities
    checks = Cli(tmp_path).json("smoke", "--url", demo_server)["checks"]
    passed = [check["check"] for check in checks if check["status"] == "passed"]
    assert passed == [name for name, (capability, _) in CHECKS.items() if capability in promised]


def test_bench_sizes_forces_and_tells_cold_from_warm(demo_server, tmp_path):
    options = ["--prompt-tokens", 300, "--output-tokens", 12, "--concurrency", 2, "--runs", 1, "--warmup", 0]
    document = Cli(tmp_path).json("bench", "--url", f"{demo_server}/v1", *options)
    [result] = document["results"]
    assert document["stack"]["settings"]["sized_by"] == "tokenize"
    assert "cache_salt" in document["stack"]["settings"]["request_extensions"]
    assert 295 <= result["measured_prompt_tokens"] <= 300
    assert (result["requests"], result["failures"], result["cache_hit_rate"]) == (2, [], 0)
    assert result["warm_cache_hit_rate"] > 0.8
    assert result["decode_tok_s"] > 0
