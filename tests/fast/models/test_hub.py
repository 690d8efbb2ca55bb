"""A model named by its repository: what is asked of the Hub, and what is kept."""

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.container.entry import validate
from sparkserve.models.checks import check_before_download
from sparkserve.plan.launch import flag_value
from sparkserve.plan.request import host_environment
from tests.support.described_models import QWEN3_8B, errors, hub_files, reported
from tests.support.mock_hub import REPO, MockHub
from tests.support.planning import plan


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as hub:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.publish(hub_files(QWEN3_8B))
        yield hub


def pinned(capsys):
    return flag_value(reported(capsys, "run", REPO, "--dry-run")[1]["nodes"][0]["argv"], "--revision")


def test_a_dry_run_uses_what_fit_has_cached_and_neither_fetches_weights(hub, capsys):
    assert errors(reported(capsys, "run", REPO, "--dry-run")[1]) == ["model-not-cached"]
    assert hub.requests == []
    assert reported(capsys, "fit", REPO)[1]["revision"] == hub.main
    assert {name for name, _ in hub.downloads} == {"config.json", "tokenizer_config.json"}
    hub.forget_traffic()
    assert pinned(capsys) == hub.main
    assert reported(capsys, "fit", f"https://huggingface.co/{REPO}")[1]["fits"]
    assert hub.requests == []


def test_a_downloaded_commit_is_kept_until_an_update(hub, capsys):
    first = hub.main
    assert main(["download", REPO]) == 0
    second = hub.publish(hub_files(QWEN3_8B | {"max_position_embeddings": 4096}))
    hub.forget_traffic()
    assert main(["download", REPO]) == 0
    assert (pinned(capsys), hub.requests) == (first, [])
    assert main(["download", REPO, "--update"]) == 0
    assert pinned(capsys) == second


def test_a_context_past_the_limit_is_refused_before_the_weights(hub, tmp_path, capsys):
    assert errors(reported(capsys, "run", REPO, "-d", "--max-model-len", "41K")[1]) == ["length-beyond-model"]
    hub.publish(hub_files(QWEN3_8B | {"max_position_embeddings": 4096}))
    recipe = f"format: 1\nmodel: {{repo: {REPO}}}\nsettings: {{MAX_MODEL_LEN: 8192}}\n"
    with pytest.raises(Refusal, match="which is 4,096"):
        check_before_download(plan(tmp_path, recipe, inherited=host_environment()).accepted(), print)
    assert "model.safetensors" not in dict(hub.downloads)


@pytest.mark.parametrize("words", [[], ["--cpu"]])
def test_a_model_too_large_for_the_machine_is_refused_before_the_weights(hub, capsys, words):
    hub.listed_sizes["model.safetensors"] = 20 * 10**12
    assert errors(reported(capsys, "run", REPO, "-d", *words)[1]) == ["weights-do-not-fit"]
    assert "model.safetensors" not in dict(hub.downloads)


def test_the_entrypoint_takes_a_model_as_its_recipe(hub, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_121a")
    monkeypatch.setenv("RECIPE", REPO)
    order = validate(None).order
    assert (order.name, flag_value(order.argv, "--revision")) == ("org--model", hub.main)


@pytest.mark.parametrize(
    ("name", "code"), [("org/other", "model-inaccessible"), ("a/b:Q4_0", "model-format")]
)
def test_a_repository_that_cannot_be_had_is_named(hub, capsys, name, code):
    assert errors(reported(capsys, "run", name, "-d")[1]) == [code]
