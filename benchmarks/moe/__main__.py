"""Times one routed-expert layer in each format: our kernels beside the best public ones.

    PYTHONPATH=mods python benchmarks/moe

Needs a GPU with 40 GiB free (20 without the peers), PyTorch and Triton. A peer that cannot be fetched, built
or run is left out with a note. Every contender is checked against the float32 reference; exits 1 if ours is
more than 1e-2 off. docs/evidence.md gives the method, and docs/kernels.md how to run this on a Spark.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import fewer_sms
import peer_exllamav3
import peer_gguf
import report
import torch
import workload
from wheels import PeerUnavailable
from workload import (
    BATCHES,
    COPIES,
    EXPERTS,
    HIDDEN,
    LIMIT,
    TOP_K,
    WIDTH,
    Batch,
    Call,
    Case,
    Contender,
    Drawn,
    Timing,
)

from sparkserve_mods.moe import layer, synthetic
from sparkserve_mods.moe.compiler import sources_digest
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.kernels import DECODE_ROWS, KernelLayer
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.selftest import TOLERANCE

STAGES = ("begin", "gate_up", "activate", "down", "finish")


@dataclass(frozen=True)
class Format:
    make: Callable[[torch.Generator], Experts]
    peer: ModuleType | None = None
    stand_in: str | None = None
    """The format whose peer's times count for this one, which that peer cannot hold."""


def exl3(shares: dict[float, float], generator: torch.Generator) -> Experts:
    rates = synthetic.rate_table(EXPERTS, shares, generator)
    return synthetic.mixed_exl3_experts(rates, HIDDEN, WIDTH, generator)


FORMATS = {
    "K2": Format(partial(exl3, {2: 1}), peer_exllamav3),
    "K3": Format(partial(exl3, {3: 1}), peer_exllamav3),
    "K4": Format(partial(exl3, {4: 1}), peer_exllamav3),
    "K2.2": Format(partial(exl3, {2: 0.8, 3: 0.2}), stand_in="K2"),
    "Hybrid": Format(partial(synthetic.hybrid_experts, EXPERTS, HIDDEN, WIDTH), peer_gguf),
    "MXFP4": Format(partial(synthetic.mxfp4_experts, EXPERTS, HIDDEN, WIDTH)),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/moe", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkserve" / "moe-peers"
    parser.add_argument("--rows", type=int, nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="K: EXL3's rate")
    parser.add_argument("--no-peers", action="store_true", help="time only our kernels")
    parser.add_argument("--peer-cache", type=Path, default=cache, help="keeps the peers' wheels and builds")
    parser.add_argument("--details", action="store_true", help="add each of our kernels and each peer path")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw the results; needs matplotlib")
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--save", type=Path, metavar="JSON", help="write the results there as they come")
    stored.add_argument("--load", type=Path, metavar="JSON", help="show saved results; needs no GPU")
    arguments = parser.parse_args()
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    for option, path in (("--plot", arguments.plot), ("--save", arguments.save)):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            parser.error(f"{option}: cannot write {path}; name a file in a writable folder")
    return arguments


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def prepare_peers(peer: ModuleType, experts: Experts, cache: Path, workspace: Path) -> list[Contender]:
    note(f"Preparing {peer.NAME}")
    try:
        return peer.contenders([workload.clone(experts) for _ in range(COPIES)], cache, workspace)
    except PeerUnavailable as error:
        note(f"Going on without {peer.NAME}: {error}")
        return []


def time_peers(peers: list[Contender], case: Case) -> dict[str, Timing]:
    timings = {}
    for peer in peers:
        if case.rows not in peer.rows:
            continue
        try:
            timing = workload.measure(peer, case)
        except RuntimeError as error:
            note(f"Left out {peer.name} at {case.rows} rows: {error}")
            continue
        if timing.error <= peer.tolerance:
            timings[peer.name] = timing
        else:
            note(f"Left out {peer.name} at {case.rows} rows: its error is {timing.error:.2g}")
    return timings


def make_experts(name: str) -> Experts:
    return FORMATS[name].make(torch.Generator("cuda").manual_seed(0))


def prepare_ours(experts: Experts) -> list[KernelLayer]:
    layers = []
    for _ in range(COPIES):
        made = layer.prepare(workload.clone(experts), top_k=TOP_K, max_rows=max(BATCHES), self_test=False)
        assert isinstance(made, KernelLayer)
        layers.append(made)
    return layers


def bind(layers: list[KernelLayer], copy: int, batch: Batch) -> Call:
    return partial(layers[copy].forward, batch.x, batch.ids, batch.weights, LIMIT)


def time_format(
    name: str, drawn: list[Drawn], arguments: argparse.Namespace, run: report.Run, workspace: Path
) -> Iterator[report.Result]:
    form, experts = FORMATS[name], make_experts(name)
    cases, layers = workload.make_cases(experts, drawn), prepare_ours(experts)
    run.scratch_mib[name] = round(sum(tensor.nbytes for tensor in layers[0].kernels.scratch) / 2**20)
    ours, narrowed, peers = Contender("sparkserve", partial(bind, layers)), None, []
    if fewer_sms.available():
        narrowed = Contender(
            "sparkserve", partial(bind, fewer_sms.narrowed(layers)), stream=fewer_sms.stream()
        )
    if form.peer and not arguments.no_peers:
        peers = prepare_peers(form.peer, experts, arguments.peer_cache, workspace)
    stand_ins = {(each.routing, each.rows): each for each in run.results if each.format == form.stand_in}
    sizes = workload.expert_bytes(experts)
    for case in cases:
        note(f"{name}, {case.routing}, {case.rows} rows")
        megabytes = case.bytes_read(sizes) / 1e6
        multiplying = case.rows * TOP_K * 3 * 2 * HIDDEN * WIDTH / (1e6 * run.tflop_s)
        timing = workload.measure(ours, case)
        on_gb10_sms = workload.measure(narrowed, case) if narrowed and case.rows <= DECODE_ROWS else None
        peer, peer_paths = form.peer.NAME if form.peer else "", time_peers(peers, case)
        if stand_in := stand_ins.get((case.routing, case.rows)):
            peer, peer_paths = f"{stand_in.peer} at {stand_in.format}", stand_in.peer_paths
        yield report.Result(
            format=name,
            routing=case.routing,
            rows=case.rows,
            distinct_experts=case.distinct_experts,
            floor_microseconds=max(1e3 * megabytes / run.read_gb_s, multiplying),
            ours=timing,
            our_kernels={},
            peer=peer,
            peer_paths=peer_paths,
            on_gb10_sms=on_gb10_sms,
            gb10_read_microseconds=1e3 * megabytes / fewer_sms.GB10_PEAK_GB_S if on_gb10_sms else None,
        )


def profile_format(name: str, drawn: list[Drawn], run: report.Run) -> None:
    layers = prepare_ours(make_experts(name))
    results = (result for result in run.results if result.format == name)
    for result, (_, _, batches) in zip(results, drawn, strict=True):
        times = workload.kernel_microseconds([bind(layers, i % COPIES, b) for i, b in enumerate(batches)])
        result.our_kernels.update(
            (stage, time) for stage in STAGES for kernel, time in times.items() if kernel.endswith(stage)
        )


def benchmark(arguments: argparse.Namespace) -> report.Run:
    run = report.Run(torch.cuda.get_device_name(), torch.__version__, sources_digest(), *workload.ceilings())
    drawn = workload.draw(sorted(set(arguments.rows)), torch.Generator("cuda").manual_seed(1))
    names = [name for name in FORMATS if name in arguments.formats]

    def save() -> None:
        if arguments.save:
            arguments.save.write_text(run.as_json())

    with tempfile.TemporaryDirectory() as workspace:
        for name in names:
            torch.cuda.empty_cache()
            for result in time_format(name, drawn, arguments, run, Path(workspace)):
                run.results.append(result)
                save()
    if arguments.details:  # last, because the profiler stays attached and could slow later launches
        for name in names:
            profile_format(name, drawn, run)
            save()
    return run


def main() -> int:
    arguments = parse_arguments()
    if arguments.load:
        try:
            run = report.Run.from_json(arguments.load.read_text())
        except (OSError, ValueError) as error:
            note(f"Cannot load {arguments.load}: {error}")
            return 1
    elif not torch.cuda.is_available():
        note("PyTorch sees no GPU. Run this on a machine with one; in a container, pass --gpus all.")
        return 1
    else:
        try:
            run = benchmark(arguments)
        except (KernelError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
            note(f"Stopped: {error}")
            if not arguments.no_peers:
                note("If a peer caused this or memory ran out, try --no-peers.")
            return 1

    print(run.as_json().rstrip() if arguments.json else report.markdown(run, arguments.details))
    if arguments.plot:
        report.plot(run, arguments.plot)
    wrong = [
        f"Our {result.format} kernels are {timing.error:.2g} off at {result.rows} rows"
        for result in run.results
        for timing in (result.ours, result.on_gb10_sms)
        if timing and not timing.error <= TOLERANCE
    ]
    for line in wrong:
        note(line)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
