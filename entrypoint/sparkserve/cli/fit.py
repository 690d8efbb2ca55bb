"""`sparkserve fit`: say whether a model fits, and at what context, before any weights are fetched."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkserve.base.console import format_size
from sparkserve.base.findings import Finding, Refusal, error, has_errors, refuse, warning
from sparkserve.cli.options import add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json, print_table
from sparkserve.flags.values import size
from sparkserve.models import fit, footprint
from sparkserve.models.fit import Sizing
from sparkserve.models.lookup import find_model, model_in, require_config, require_servable, settings_of
from sparkserve.plan.launch import Launch
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request, host_environment, read_request
from sparkserve.recipes.model_names import NamedModel

_WIDTHS = {"bf16": 2, "fp8": 1}
_STREAMS = (1, 4)
# A plan with only these errors still says what would be served, and `fit` gives its own verdict on them.
_OWN_VERDICT = ("weights-do-not-fit", "too-few-nodes")


def _count(text: str) -> int:
    try:
        if 0 < (value := size(text)) < 2**40:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a positive whole number, such as 4 or 128K")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="MODEL_OR_RECIPE", help="ORG/NAME, its page's address, a folder, or a recipe"
    )
    parser.add_argument("--context", type=_count, metavar="N", help="the tokens that must fit, such as 128K")
    parser.add_argument("--nodes", type=_count, metavar="N", help="Sparks (default: the recipe's, or 1)")
    parser.add_argument(
        "--with",
        dest="beside",
        action="append",
        default=[],
        metavar="RECIPE",
        help="leave room for this recipe or model on each Spark; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    request = read_request(args.recipe, host_environment(), env_file=args.config, overrides=args.overrides)
    nodes, context = args.nodes, args.context
    findings: list[Finding] = []
    if named := model_in(request, args.recipe):
        sizing, findings = _of_model(named, request)
    else:
        launch = _launch(request)
        sizing = _of_recipe(launch)
        nodes, context = nodes or len(launch.nodes), context or footprint.context_of(launch.nodes[0].argv)
    sizing = replace(sizing, others=sum(_taken_by(name, args) for name in args.beside))
    nodes = nodes or 1
    findings += _verdict(sizing, nodes, context)
    report = _report(sizing, nodes, context, findings)
    if args.json:
        print_json(report)
    else:
        _print(report, sizing)
        print_findings(findings)
    return int(has_errors(findings))


def _of_model(named: NamedModel, request: Request) -> tuple[Sizing, list[Finding]]:
    if problems := [
        each for each in request.findings if each.code != "unknown-recipe" and has_errors([each])
    ]:
        raise Refusal(*problems)
    resolved = settings_of(request)
    model = find_model(named, resolved.host_env, "cache-first")
    require_config(model)
    sizing = fit.of_model(model)
    if entry := resolved.given.get("GPU_MEMORY_UTILIZATION"):
        sizing = replace(sizing, share=_share(entry.value, str(entry)))
    try:
        require_servable(model)
    except Refusal as refusal:
        return sizing, [replace(finding, level="warning") for finding in refusal.findings]
    return sizing, []


def _share(text: str, found: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise refuse("bad-memory-share", f"{found} is not a share between 0 and 1", "Give one such as 0.8.")


def _launch(request: Request) -> Launch:
    plan = make_plan(replace(request, assume_nodes=True))
    if plan.launch is None or has_errors(each for each in plan.findings if each.code not in _OWN_VERDICT):
        raise Refusal(*plan.findings)
    return plan.launch


def _of_recipe(launch: Launch) -> Sizing:
    model = footprint.served_model(launch, online=False) or footprint.served_model(launch, online=True)
    if model is None:  # a folder that is no model, weights that an image fetches, or no Hub
        named = NamedModel(launch.nodes[0].argv[2], launch.recipe.model.revision)
        model = find_model(named, launch.host_env, "cache-first")
    require_config(model)
    return fit.of_launch(launch, model) if launch.recipe.device == "gpu" else fit.of_model(model)


def _taken_by(reference: str, args: argparse.Namespace) -> int:
    taken = footprint.node_bytes(_launch(request_from(args, reference)))
    if taken is None:
        message = f"how much memory {reference} takes is not known before its weights are here"
        raise refuse("size-unknown", message, f"Run `sparkserve download {reference}`, or give it `size_gb`.")
    return taken


def _sparks(nodes: int) -> str:
    return "1 Spark" if nodes == 1 else f"{nodes} Sparks"


def _verdict(sizing: Sizing, nodes: int, context: int | None) -> Iterator[Finding]:
    longest, room, limit = sizing.longest(nodes), sizing.room(nodes), sizing.limit
    more = "Use more Sparks (--nodes), or a smaller quantization of the model."
    if context and limit and context > limit:
        message = f"a context of {context:,} tokens is past the model's limit, which is {limit:,}"
        yield error("length-beyond-model", message, f"Ask for {limit} or less.")
    if not sizing.splits(nodes):
        working = ", ".join(str(count) for count in range(1, 9) if sizing.splits(count))
        message = f"the model's {sizing.config.heads} attention heads cannot be shared among {_sparks(nodes)}"
        yield error("heads-do-not-divide", message, f"Use one of {working}.")
    elif sizing.weights is None or room is None:
        message = f"{sizing.model.name} holds no weights, so the room beside them is not known"
        yield warning("size-unknown", message, "Name its repository, or complete the folder.")
    elif longest == 0:
        message = (
            f"the weights need {format_size(sizing.weights / nodes)} on each node, and vLLM may use "
            f"{format_size(sizing.budget(nodes))}, of which its own work takes about "
            f"{format_size(footprint.WORKING)}"
        )
        yield error("weights-do-not-fit", message, more)
    elif longest and context and limit and longest < context <= limit:
        message = (
            f"a context of {context:,} tokens needs more than the {format_size(room)} left for the cache"
        )
        yield error("context-does-not-fit", message, f"Ask for {longest} or less. Or: {more}")
    if reason := sizing.unknown_layout:
        message = f"sparkserve does not know how this model's KV cache is laid out: {reason}"
        yield warning("unknown-layout", message, "With MAX_MODEL_LEN=auto, vLLM takes the longest that fits.")


def _report(sizing: Sizing, nodes: int, context: int | None, findings: list[Finding]) -> dict[str, Any]:
    cache, longest = sizing.cache(1, _WIDTHS["bf16"]), sizing.longest(nodes)
    needed = sizing.cache(nodes)
    return {
        "model": sizing.model.name,
        "revision": sizing.model.commit,
        "architecture": sizing.config.architecture,
        "attention": cache.kind if cache else None,
        "download_bytes": sizing.model.download_bytes if sizing.model.commit else 0,
        "weights_bytes": sizing.weights,
        "kv_bytes_per_token": cache.token_bytes if cache else None,
        "model_limit": sizing.limit,
        "nodes": nodes,
        "context": context,
        "kv_bytes": needed.bytes_for(context, sizing.batched_tokens) if needed and context else None,
        "max_context": longest,
        "fits": False if has_errors(findings) else None if longest is None else True,
        "layouts": [_layout(sizing, count) for count in sorted({1, 2, 4, nodes})],
        "findings": [finding.as_json() for finding in findings],
    }


def _cache_types(sizing: Sizing) -> dict[str, int | None]:
    """The table's columns, with the width of a value. A packed cache has none, and replaces bf16."""
    packed = sizing.storage.packed
    return {"fp8": _WIDTHS["fp8"], packed.partition("_")[0]: None} if packed else {**_WIDTHS}


def _layout(sizing: Sizing, nodes: int) -> dict[str, Any]:
    room = sizing.room(nodes)
    return {
        "nodes": nodes,
        "heads_divide": sizing.splits(nodes),
        "weights_bytes": sizing.weights and sizing.weights // nodes,
        "cache_bytes": room and max(room, 0),
        "max_context": {
            name: {str(streams): sizing.longest(nodes, width, streams) for streams in _STREAMS}
            for name, width in _cache_types(sizing).items()
        },
    }


def _print(report: dict[str, Any], sizing: Sizing) -> None:
    def sized(value: int | None) -> str:
        return "unknown" if value is None else format_size(value)

    def counted(value: int | None) -> str:
        return "unknown" if value is None else f"{value:,}" if value else "-"

    cache = "unknown"
    if (narrow := sizing.cache(1, _WIDTHS["fp8"])) is not None:
        each = f"{report['kv_bytes_per_token']:,} bytes a token in bf16, {narrow.token_bytes:,} in fp8"
        if sizing.storage.packed and (packed := sizing.cache(1)):
            each += f", {packed.token_bytes:,} in {sizing.storage.packed}"
        cache = f"{report['attention']}: {each}"
    facts = {
        "Model": f"{report['model']} {report['revision'] or ''}".strip(),
        "Download": sized(report["download_bytes"]) if report["revision"] else "none",
        "Weights": f"{sized(report['weights_bytes'])} in memory",
        "KV cache": cache,
        "Limit": f"{counted(report['model_limit'])} tokens",
        "Memory": f"{format_size(sizing.budget(report['nodes']))} for vLLM on each Spark",
    }
    print("\n".join(f"{name:<9} {text}" for name, text in facts.items()), end="\n\n")
    rows = [
        [
            str(layout["nodes"]) + ("" if layout["heads_divide"] else " (the heads do not divide)"),
            sized(layout["weights_bytes"]),
            sized(layout["cache_bytes"]),
            *(counted(length) for lengths in layout["max_context"].values() for length in lengths.values()),
        ]
        for layout in report["layouts"]
    ]
    contexts = [f"{name}, {n} stream{'s' * (n > 1)}" for name in _cache_types(sizing) for n in _STREAMS]
    print_table(["Sparks", "Weights each", "Cache each", *contexts], rows)
    where = _sparks(report["nodes"])
    verdicts = {
        True: f"It fits {where}, with a context of up to {counted(report['max_context'])} tokens.",
        False: f"It does not fit {where} as asked.",
        None: f"Which context fits {where} is not known.",
    }
    print(f"\n{verdicts[report['fits']]}", flush=True)
