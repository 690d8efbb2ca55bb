"""Models without a recipe, served by their names on the CPU engine."""

import shlex
import subprocess

import pytest

from tests.support.serving import Cli


@pytest.mark.parametrize(
    ("model", "check"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "known-answers"),
        ("sentence-transformers/all-MiniLM-L6-v2", "embedding"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank"),
        ("openai-community/gpt2", "completion"),
    ],
)
def test_it_serves_answers_its_curl_line_and_passes_smoke(tmp_path, model, check):
    cli = Cli(tmp_path)
    with cli.serving(model, "--cpu", "--native") as start:
        curl = shlex.split(start.result.stdout.splitlines()[-1])
        subprocess.run([*curl, "--fail", "--silent", "--noproxy", "*"], check=True)
        checks = cli.json("smoke", "--recipe", model)["checks"]
        assert {each["check"]: each["status"] for each in checks}[check] == "passed"
        assert "Ready after" in cli.run("logs", model).stdout
