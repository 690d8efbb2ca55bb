"""`smoke` and `report` on models that do not chat."""

import asyncio
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sparkserve.cli.main import main
from sparkserve.probe.smoke import smoke
from sparkserve.probe.target import Target


def meaning(text):
    return [1.0, 3.0 * ("France" in text), len(text) / 100]


def embeddings(vector=lambda text, texts: meaning(text), index=lambda number: number):
    def answer(body):
        texts = body["input"]
        return {"data": [{"index": index(n), "embedding": vector(t, texts)} for n, t in enumerate(texts)]}

    return "embeddings", answer


def ranking(sign):
    def answer(body):
        scores = [sign * meaning(text)[1] for text in body["documents"]]
        return {"results": [{"index": n, "relevance_score": score} for n, score in enumerate(scores)][::-1]}

    return "rerank", answer


def served(route, answer, work):
    """Return what `work` makes of the URL of a server with this one route."""

    async def respond(request):
        return web.json_response(answer(await request.json()))

    async def models(_):
        return web.json_response({"data": [{"id": "m"}]})

    async def run():
        app = web.Application()
        app.add_routes([web.get("/v1/models", models), web.post(f"/v1/{route}", respond)])
        async with TestServer(app) as server:
            return await asyncio.to_thread(work, f"http://127.0.0.1:{server.port}")

    return asyncio.run(run())


def outcomes(route, answer, capabilities=None):
    checks = served(route, answer, lambda url: smoke(Target(url, capabilities=capabilities)))
    return {outcome.check: outcome.status == "passed" for outcome in checks.outcomes}


@pytest.mark.parametrize(
    ("server", "right", "steady"),
    [
        (embeddings(), True, True),
        (embeddings(lambda *_: [1.0, 2.0]), False, True),
        (embeddings(lambda text, texts: [*meaning(text), len(texts)]), True, False),
        (embeddings(lambda *_: [math.nan]), False, False),
        (embeddings(lambda *_: [0.0]), False, False),
        (embeddings(index=lambda _: 0), False, False),
    ],
)
def test_an_embedder_is_recognised_and_each_fault_fails_its_check(server, right, steady):
    assert outcomes(*server) == {"embedding": right, "embedding-batch": steady}


@pytest.mark.parametrize(("sign", "right"), [(1, True), (-1, False), (0, False)])
def test_a_reranker_must_put_the_answer_first(sign, right):
    assert outcomes(*ranking(sign)) == {"rerank": right}


def test_a_stated_capability_that_the_server_lacks_fails():
    assert outcomes(*embeddings(), frozenset({"rerank"})) == {"rerank": False}


@pytest.mark.parametrize(("text", "right"), [(" Thursday, Friday", True), (" the the", False)])
def test_a_base_model_must_continue_a_list(text, right):
    found = outcomes("completions", lambda _: {"choices": [{"text": text}]}, frozenset({"completion"}))
    assert found == {"completion": right}


def test_a_report_of_an_embedder_skips_the_benchmark_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setattr("sparkserve.cli.report.is_loopback", lambda _: False)  # spares the host's checkup
    path = tmp_path / "report.md"
    assert served(*embeddings(), lambda url: main(["report", f"--url={url}", f"--output={path}"])) == 0
    assert "not everything was checked. Skipped: the benchmark (the model does not chat)" in path.read_text()
