"""Times one routed-expert layer in both 2-bit formats: our kernels beside the best public ones.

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
from functools import partial
from pathlib import Path
from types import ModuleType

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
    Timing,
)

from sparkserve_mods.moe import layer, synthetic
from sparkserve_mods.moe.compiler import sources_digest
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.selftest import TOLERANCE

FORMATS = {"EXL3": (synthetic.exl3_experts, peer_exllamav3), "Hybrid": (synthetic.hybrid_experts, peer_gguf)}
STAGES = ("begin", "gate_up", "activate", "down", "finish")

Profile = Callable[[], dict[str, float]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/moe", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkserve" / "moe-peers"
    parser.add_argument("--rows", type=int, nargs="+", choices=BATCHES, default=list(BATCHES))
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


def prepare_peers(peer: ModuleType, experts: Experts, cache: Path) -> list[Contender]:
    note(f"Preparing {peer.NAME}")
    try:
        with tempfile.TemporaryDirectory() as workspace:
            return peer.contenders([workload.clone(experts) for _ in range(COPIES)], cache, Path(workspace))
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


def time_format(name: str, arguments: argparse.Namespace, run: report.Run) -> Iterator[Profile]:
    """Add one result after another to `run`, and yield the function that profiles it."""
    make, peer = FORMATS[name]
    generator = torch.Generator("cuda").manual_seed(0)
    experts = make(EXPERTS, HIDDEN, WIDTH, generator)
    cases = workload.make_cases(experts, sorted(set(arguments.rows)), generator)
    layers = [
        layer.prepare(workload.clone(experts), top_k=TOP_K, max_rows=max(BATCHES)) for _ in range(COPIES)
    ]
    scratch = {tensor.data_ptr(): tensor.nbytes for each in layers for tensor in each.kernels.scratch}
    run.scratch_mib[name] = round(sum(scratch.values()) / 2**20)

    def bind(copy: int, batch: Batch) -> Call:
        return partial(layers[copy].forward, batch.x, batch.ids, batch.weights, LIMIT)

    ours = Contender("sparkserve", bind)
    peers = [] if arguments.no_peers else prepare_peers(peer, experts, arguments.peer_cache)
    expert_bytes = sum(tensor.nbytes for tensor in vars(experts).values()) / EXPERTS
    for case in cases:
        note(f"{name}, {case.routing}, {case.rows} rows")
        reading = case.distinct_experts * expert_bytes / (1e3 * run.read_gb_s)
        multiplying = case.rows * TOP_K * 3 * 2 * HIDDEN * WIDTH / (1e6 * run.tflop_s)
        result = report.Result(
            format=name,
            routing=case.routing,
            rows=case.rows,
            distinct_experts=case.distinct_experts,
            floor_microseconds=max(reading, multiplying),
            ours=workload.measure(ours, case),
            our_kernels={},
            peer=peer.NAME,
            peer_paths=time_peers(peers, case),
        )
        run.results.append(result)
        yield partial(workload.kernel_microseconds, ours, case)


def benchmark(arguments: argparse.Namespace) -> report.Run:
    run = report.Run(torch.cuda.get_device_name(), torch.__version__, sources_digest(), *workload.ceilings())

    def save() -> None:
        if arguments.save:
            arguments.save.write_text(run.as_json())

    profiles = []
    for name in FORMATS:
        for profile in time_format(name, arguments, run):
            profiles.append(profile)
            save()
    if arguments.details:  # last, because the profiler stays attached and could slow later launches
        for result, profile in zip(run.results, profiles, strict=True):
            kernels = profile()
            result.our_kernels.update(
                (stage, time) for stage in STAGES for name, time in kernels.items() if name.endswith(stage)
            )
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
    wrong = [result for result in run.results if not result.ours.error <= TOLERANCE]
    for result in wrong:
        note(f"Our {result.format} kernels are {result.ours.error:.2g} off at {result.rows} rows")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
