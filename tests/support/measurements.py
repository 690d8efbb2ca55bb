"""Results made from given figures."""

from sparkserve.probe.quality.scores import Evaluation, Passage
from sparkserve.probe.results import Benchmark, Result, summarise


def benchmark(runs=(50, 51, 49), metric="decode_tok_s", flags=(), size=512, **stack):
    middle, spread = summarise([[value] for value in runs])
    case = {"workload": "prose", "depth": 0, "prompt_tokens": size, "output_tokens": 64, "concurrency": 1}
    counts = {"requests": len(runs), "failed": 0, "short": 0, "failures": []}
    result = Result(**case, **counts, **{metric: middle}, spread={metric: spread}, flags=list(flags))
    return Benchmark(stack={"model": "m"} | stack, results=[result], findings=[])


def scored(losses, token=1):
    fields = {"name": "", "kind": "own", "size_bytes": 4, "tokens": [token], "top_tokens": [token]}
    passages = [Passage(sha256=str(n), logprobs=[-loss], **fields) for n, loss in enumerate(losses)]
    return Evaluation(stack={}, passages=passages, suites={}, findings=[])
