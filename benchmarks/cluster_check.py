"""How much longer does checking four slow nodes take than checking one?

    .venv-test/bin/python -m benchmarks.cluster_check [--delay SECONDS] [--runs N]

The nodes are folders behind a scripted `ssh` that waits before every command. The check is the real one: the
doctor, the links, the image and the weights. All the nodes' shells share this machine's processors.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace

from sparkserve.container.prepare import weights_of
from sparkserve.host.cluster.preflight import check_nodes
from sparkserve.host.cluster.sync.image import StoredImage
from sparkserve.weights.ensure import ensure_weights
from tests.support.checkpoints import checkpoint_files
from tests.support.mock_hub import MockHub
from tests.support.scripted_nodes import ScriptedNodes
from tests.support.sparks import switched

LIMIT = 1.5
RECIPE = (
    "model: {repo: org/model}\nsettings: {GPU_MEMORY_UTILIZATION: 0.01}\nargs: {tensor-parallel-size: 5}\n"
)
IMAGE = StoredImage("sparkserve-spark:benchmark", "sha256:1111", 1, (), containerd=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--delay", type=float, default=1.0, help="before each answer (default: 1)")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, MockHub() as hub:
        # The head answers at once, so it is left out: every node that is timed is a slow one.
        nodes = ScriptedNodes(folder, switched(5))
        os.environ.update(nodes.env)
        for rank in range(1, 5):
            (nodes[rank] / "delay").write_text(str(args.delay))
            nodes.give_image(rank, IMAGE.id)
        request, launch = nodes.plan(RECIPE)
        hub.publish(checkpoint_files())
        ensure_weights(*weights_of(launch.recipe), {**launch.host_env, "HF_ENDPOINT": hub.url}, report=str)

        seconds = {1: [], 4: []}
        for _ in range(args.runs):
            for count, times in seconds.items():
                began = time.perf_counter()
                checkup = check_nodes(request, replace(launch, nodes=launch.nodes[1 : count + 1]), IMAGE)
                times.append(time.perf_counter() - began)
                assert [(each.has_image, len(each.stocks)) for each in checkup.nodes] == [(True, 1)] * count
    one, four = map(statistics.median, seconds.values())
    print(f"1 node: {one:.2f} s; 4 nodes: {four:.2f} s; ratio {four / one:.2f} (limit {LIMIT})")
    return int(four / one > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
