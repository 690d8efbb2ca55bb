"""A benchmark as a short forum post, in the rows that llama-benchy prints."""

from statistics import mean, pstdev

from sparkserve.probe.markdown import escape, flag_notes, folded_stack, result_notes, situations_table, table
from sparkserve.probe.results import Benchmark, Result


def _figure(result: Result, metric: str, scale: int = 1) -> str:
    if metric not in result.spread:
        return "-"
    runs = [scale * value for value in result.spread[metric].runs]
    return f"{mean(runs):.2f}" + (f" ± {pstdev(runs):.2f}" if len(runs) > 1 else "")


def _table(results: list[Result], model: str) -> str:
    parallel = any(result.concurrency > 1 for result in results)
    mixed = len({result.workload for result in results}) > 1
    noted = any(map(result_notes, results))
    rows = []
    for result in results:
        suffix = f" @ d{result.depth}" if result.depth else ""
        suffix += (f" (c{result.concurrency})" if parallel else "") + (f" {result.workload}" if mixed else "")
        for test, metric, wait in (
            (f"pp{result.prompt_tokens}", "prefill_tok_s", _figure(result, "ttft_s", 1000)),
            (f"tg{result.output_tokens}", "decode_tok_s", ""),
        ):
            total = [_figure(result, f"aggregate_{metric}")] if parallel else []
            notes = [result_notes(result)] if noted else []
            rows.append([model, test + suffix, *total, _figure(result, metric), wait, *notes])
    rates = ["t/s (total)", "t/s (req)"] if parallel else ["t/s"]
    return table(["model", "test", *rates, "e2e_ttft (ms)", *(["notes"] if noted else [])], rows)


def forum_post(benchmark: Benchmark) -> str:
    results = benchmark.results
    if not results:
        return "Nothing was measured."
    method = "`sparkserve bench`: mean ± standard deviation of cold runs. pp counts the whole wait for text."
    if any(result.depth for result in results):
        method += " The context at depth was loaded first."
    parts = [_table(results, escape(str(benchmark.stack["model"]))), method, *flag_notes(results)]
    if benchmark.situations:
        parts += [situations_table(benchmark.situations), "Median (lowest-highest) of the runs."]
    return "\n\n".join([*parts, folded_stack(benchmark.stack)])
