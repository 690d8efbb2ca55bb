"""The real tool-eval-bench, installed from its lock, against a server whose right score is known."""

import pytest

from sparkserve.probe.quality.scores import Evaluation, score
from tests.support.scripted_scoring import scoring_server
from tests.support.serving import Cli


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


def test_the_score_is_the_known_one_whatever_the_surroundings_say(home, tmp_path):
    with scoring_server() as server, scoring_server() as other:
        (home / ".env").write_text("TOOL_EVAL_PROVIDER=unknown\n")
        surroundings = {
            "TOOL_EVAL_BASE_URL": other.url,
            "TOOL_EVAL_PROVIDER": "unknown",
            "API_KEY": "its-key",
        }
        cli = Cli(tmp_path, SPARKSERVE_HOME=home, DOCKER_HOST=f"unix://{tmp_path}/no-engine", **surroundings)
        scenarios = "--scenarios=TC-01,TC-02,TC-04,TC-45"  # the last needs tool_choice="required"
        document = cli.json("eval", "--url", server.url, "--suite=tools", scenarios)
    cases = Evaluation.model_validate(document).suites["tools"]
    known = {"TC-01": [50], "TC-02": [0], "TC-04": [100], "TC-45": []}
    assert {case.name: case.scores for case in cases} == known
    assert [finding["code"] for finding in document["findings"]] == ["answers-limited", "scenario-skipped"]
    assert score(cases) == 50
    assert document["stack"]["versions"]["tool-eval-bench"] == "3.0.0"
    assert (server.keys, other.keys) == ({"Bearer its-key"}, set())
    assert {path.name for path in tmp_path.iterdir()} <= {".env", "state"}
    assert not [
        path for path in home.glob("*/runs/**/*") if path.is_file() and b"its-key" in path.read_bytes()
    ]


def test_a_server_that_refuses_tools_gets_no_score_and_its_words_are_passed_on(home, tmp_path):
    cli = Cli(tmp_path, SPARKSERVE_HOME=home, DOCKER_HOST=f"unix://{tmp_path}/no-engine")
    with scoring_server(refusal="it needs a parser") as server:
        document = cli.json("eval", "--url", server.url, "--suite=tools", "--scenarios=TC-01", status=1)
    finding = document["findings"][-1]
    assert finding["code"] == "failed-requests" and "it needs a parser" in finding["message"]
    assert score(Evaluation.model_validate(document).suites["tools"]) is None


def test_its_complaint_is_passed_on(home, tmp_path):
    cli = Cli(tmp_path, SPARKSERVE_HOME=home, DOCKER_HOST=f"unix://{tmp_path}/no-engine")
    with scoring_server() as server:
        document = cli.json("eval", "--url", server.url, "--suite=tools", "--scenarios=TC-999", status=1)
    [finding] = document["findings"]
    assert finding["code"] == "tool-bench-failed" and "TC-999" in finding["message"]
