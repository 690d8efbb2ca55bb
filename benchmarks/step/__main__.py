"""Measures a decode step of the whole DeepSeek-V4-Flash in the real engine: its bytes, launches and time.

    .venv-test/bin/python -m benchmarks.step

The weights are random, so nothing is downloaded. It needs the memory of a Spark, or with --share-weights
12 GiB for each configuration. docs/speed.md explains the columns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.step.configurations import CONFIGURATIONS, EngineFailed, Process, read_step
from benchmarks.step.products import SHAPES, time_products
from benchmarks.step.report import markdown
from benchmarks.step.results import Product, Step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks.step", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="*", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    parser.add_argument("--no-products", action="store_true", help="leave out the table of packed products")
    parser.add_argument(
        "--share-weights",
        action="store_true",
        help="give like layers the same memory, start all engines at once, and time them in turn",
    )
    parser.add_argument("--wait-for", metavar="COMMAND", help="run this after the starts, before any timing")
    parser.add_argument(
        "--logs", type=Path, metavar="FOLDER", help="keep the engines' logs in this new folder"
    )
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--save", type=Path, metavar="JSON", help="write the results there as they come")
    stored.add_argument("--load", type=Path, metavar="JSON", help="show saved results; needs no GPU")
    arguments = parser.parse_args()
    if arguments.logs and arguments.logs.exists():
        parser.error(f"--logs: {arguments.logs} exists; name a new folder")
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"--save: there is no folder {arguments.save.parent}")
    return arguments


def ready_engines(arguments: argparse.Namespace, folder: Path) -> Iterator[Process]:
    names = list(dict.fromkeys(arguments.only))
    for together in [names] if arguments.share_weights else [[name] for name in names]:
        print(f"Starting {', '.join(together)}", file=sys.stderr)
        processes = [Process(name, folder / name, arguments.share_weights) for name in together]
        for process in processes:
            process.await_ready()
        if arguments.wait_for:
            subprocess.run(arguments.wait_for, shell=True, check=True)
        yield from processes


def benchmark(arguments: argparse.Namespace, folder: Path) -> int:
    card, steps, products, faults = torch.cuda.get_device_name(), [], [], []

    def save() -> None:
        if arguments.save:
            found = {"card": card, "steps": list(map(asdict, steps)), "products": list(map(asdict, products))}
            arguments.save.write_text(json.dumps({"format_version": 1, **found}) + "\n")

    for process in ready_engines(arguments, folder):
        try:
            steps.append(process.measure())
        except EngineFailed as failure:
            faults.append(str(failure))
        save()
    if not arguments.no_products:
        products += time_products()
        faults += untimed_shapes(steps)
        save()
    print(markdown(card, steps, products))
    print(*faults, sep="\n", end="", file=sys.stderr)
    return 1 if faults else 0


def untimed_shapes(steps: list[Step]) -> list[str]:
    timed = {(bits, *shape) for widths, *shape in SHAPES.values() for bits in widths}
    served = {tuple(shape) for step in steps for shape in step.packed_shapes}
    return [f"The engine packs {shape}, which products.py does not time." for shape in sorted(served - timed)]


def main() -> int:
    arguments = parse_arguments()
    if arguments.load:
        try:
            saved = json.loads(arguments.load.read_bytes())
            steps, products = map(read_step, saved["steps"]), [Product(**each) for each in saved["products"]]
            print(markdown(saved["card"], list(steps), products))
        except (OSError, ValueError, KeyError, TypeError) as problem:
            sys.exit(f"Cannot load {arguments.load}, which --save must have written: {problem!r}")
        return 0
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. Run this on a machine with one.")
    with tempfile.TemporaryDirectory() as scratch:
        return benchmark(arguments, (arguments.logs or Path(scratch)).resolve())


if __name__ == "__main__":
    sys.exit(main())
