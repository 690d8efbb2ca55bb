"""The hybrid's drafter came after its first users' settings, which must keep working."""

import pytest

from sparkserve.plan.launch import json_flag
from sparkserve.weights.needs import weights_of
from tests.support.planning import codes, only, plan

HYBRID = "deepseek-v4-flash-hybrid-iq2"
NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""


@pytest.mark.parametrize(
    ("env", "method", "found"),
    [
        ("", "dspark", []),
        ("MAX_MODEL_LEN=16384\nGPU_MEMORY_UTILIZATION=0.9", "dspark", []),
        ("GPU_MEMORY_UTILIZATION=0.86", None, ["drafter-left-out"]),
        ("GPU_MEMORY_UTILIZATION=0.72", None, ["drafter-left-out"]),
        ("GPU_MEMORY_UTILIZATION=0.86\nDSPARK_TOKENS=5", "dspark", []),
        ("GPU_MEMORY_UTILIZATION=0.72\nDSPARK_TOKENS=0", None, []),
        (f"EXTRA_VLLM_ARGS={NGRAM}", "ngram", []),
    ],
)
def test_the_drafter_gives_way_unless_it_is_asked_for(tmp_path, env, method, found):
    result = plan(tmp_path, HYBRID, env=env)
    argv = result.accepted().nodes[0].argv
    assert (json_flag(argv, "--speculative-config").get("method"), codes(result)) == (method, found)
    assert len(weights_of(result.launch.recipe, argv)) == 1 + (method == "dspark")


def test_a_drafter_that_is_asked_for_must_fit(tmp_path):
    only(plan(tmp_path, HYBRID, env="GPU_MEMORY_UTILIZATION=0.72\nDSPARK_TOKENS=5"), "weights-do-not-fit")


def test_only_a_drafter_may_be_a_part(tmp_path):
    [finding] = plan(tmp_path, "format: 1\nmodel: {repo: org/model, tensors: mtp.}\n").findings
    assert "for a drafter only" in finding.message
