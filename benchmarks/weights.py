"""How long verifying weights takes: the first time, and on every later start.

    python benchmarks/weights.py [--gib 2] [--shards 4] [--folder DIR]

It writes a synthetic snapshot, laid out as another tool would leave it, on the disk under test.
"""

import argparse
import hashlib
import os
import resource
import tempfile
import time
from pathlib import Path

from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.pagecache import release_pages
from sparkserve.weights.source import Weights

WEIGHTS = Weights("benchmark/model", "0" * 40)


def add_file(repo: Path, name: str, mebibytes: int) -> None:
    block, digest, draft = os.urandom(2**20), hashlib.sha256(), repo / "draft"
    with draft.open("wb") as file:
        for _ in range(mebibytes):
            file.write(block)
            digest.update(block)
    blob = draft.replace(repo / "blobs" / digest.hexdigest())
    (repo / "snapshots" / str(WEIGHTS.revision) / name).symlink_to(blob)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=2)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as cache:
        repo = Path(cache) / "models--benchmark--model"
        (repo / "blobs").mkdir(parents=True)
        (repo / "snapshots" / str(WEIGHTS.revision)).mkdir(parents=True)
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            add_file(repo, name, 1)
        for number in range(1, args.shards + 1):
            add_file(
                repo, f"model-{number:05}-of-{args.shards:05}.safetensors", args.gib * 1024 // args.shards
            )
        release_pages(repo)
        for label in ("first start", "later start"):
            started = time.perf_counter()
            ensure_weights(WEIGHTS, {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"})
            print(
                f"{label}: {time.perf_counter() - started:.3f} s for {args.gib} GiB in {args.shards} shards"
            )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
