"""`eval` on the real engine. Run with -s to see the figures that docs/evidence.md gives."""

import pytest

from sparkserve.probe.quality.material import fixed_texts
from sparkserve.probe.quality.scores import load, loss_per_token
from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.serving import Cli

DEMO = load_recipe(catalogue()["demo"]).recipe.model
LARGER = ("HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951")
SHORT = ("--suite=logprobs,recall", "--lengths=512", "--depths=25,75")


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality")
    return Cli(folder, DOCKER_HOST=f"unix://{folder}/no-engine.sock", WARM_UP_REQUESTS="0")


@pytest.fixture(scope="module")
def first(cli):
    """One start of the demo, for all that is asked of it."""
    with cli.serving("demo", "--solo", "--native"):
        cli.run("eval", "demo", *SHORT, "--save=first.json")
        cli.run("eval", "--suite=tools", "--scenarios=TC-10,TC-11", "--save=tools.json")
        sizes = ["--prompt-tokens=128", "--output-tokens=8", "--runs=1", "--warmup=0"]
        return cli.json("bench", *sizes, "--beside=512", "--second-turn=512")


def compared_with_first(cli, recipe, file):
    with cli.serving(recipe, "--solo", "--native"):
        cli.run("eval", *SHORT, f"--save={file}")
    print(cli.run("eval", "compare", "first.json", file).stdout)
    return cli.json("eval", "compare", "first.json", file)


def test_tool_eval_bench_grades_the_demo(cli, first):
    cases = load(cli.folder / "tools.json").suites["tools"]
    print(cases)
    assert {case.name: len(case.scores) for case in cases} == {"TC-10": 1, "TC-11": 1}


def test_an_answer_is_timed_beside_a_long_prompt_and_a_second_turn_is_cached(first):
    beside, second = (situation["medians"] for situation in first["situations"])
    print(beside, second)
    assert beside.keys() == {"alone_decode_tok_s", "decode_tok_s", "longest_pause_s", "ttft_s"}
    assert second["cache_hit_rate"] > 0.8


def test_two_starts_of_one_model_do_not_differ(cli, first):
    comparison = compared_with_first(cli, "demo", "second.json")
    assert {change["verdict"] for change in comparison["changes"]} <= {"the same", "within noise"}
    assert comparison["top_token"]["share"] > 0.999
    assert (len(comparison["changes"]), comparison["cases"], comparison["left_out"]) == (5, [], [])


def test_a_larger_model_is_better(cli, first):
    text = catalogue()["demo"].read_text().replace(DEMO.repo, LARGER[0]).replace(DEMO.revision, LARGER[1])
    (cli.folder / "larger.yaml").write_text(text.replace("size_gb: 0.27", "size_gb: 0.72"))
    comparison = compared_with_first(cli, str(cli.folder / "larger.yaml"), "larger.json")
    overall = comparison["changes"][0]
    assert (overall["figure"], overall["verdict"]) == ("loss per token, all text", "better")
    assert comparison["top_token"]["share"] < 0.9


def test_the_likelihood_is_that_of_transformers(cli, first):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEMO.repo, revision=DEMO.revision)
    model = AutoModelForCausalLM.from_pretrained(DEMO.repo, revision=DEMO.revision, dtype=torch.float32)
    passages, total, count = load(cli.folder / "first.json").passages, 0.0, 0
    for text, passage in zip(fixed_texts(), passages, strict=True):
        tokens = tokenizer(text.text, return_tensors="pt").input_ids
        with torch.no_grad():
            loss = model(tokens, labels=tokens).loss.item()
        assert loss_per_token([passage]) == pytest.approx(loss, rel=0.01)
        total, count = total + loss * (tokens.numel() - 1), count + tokens.numel() - 1
    print(f"{count} tokens: Transformers {total / count:.7f}, eval {loss_per_token(passages):.7f}")
    assert loss_per_token(passages) == pytest.approx(total / count, rel=0.01)
