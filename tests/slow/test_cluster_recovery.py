"""A real pair fails together and comes back unaided, with no launcher attached. `-s` prints the times."""

import time
from contextlib import contextmanager

import psutil

from tests.support.images import docker
from tests.support.serving import BOOT_PATIENCE
from tests.support.serving_pair import RECIPE, greedy_texts, serving_pair


def test_the_pair_recovers_from_each_fault(base_image, demo_image):
    with serving_pair(base_image) as pair:
        texts = greedy_texts(pair.url)
        (container,) = pair.worker.containers()

        @contextmanager
        def killed_container():
            docker("kill", container)
            yield
            docker("start", container)

        @contextmanager
        def killed_engine():
            first = psutil.Process(int(docker("inspect", "--format={{.State.Pid}}", container)))
            (engine,) = (
                each for each in first.children(recursive=True) if "Worker" in " ".join(each.cmdline())
            )
            engine.kill()
            yield

        faults = {
            "link cut": pair.worker.unplugged,
            "container killed": killed_container,
            "engine killed": killed_engine,
        }
        for name, fault in faults.items():
            pair.until(lambda: pair.health() == "healthy", 60)
            began = time.monotonic()
            with fault():
                pair.until(lambda: pair.health() == "unhealthy", 60 - (time.monotonic() - began))
                noticed = time.monotonic() - began
                assert "rank 1" in pair.rig.cli.run("status").stderr
            lifted = time.monotonic()
            pair.until(lambda: pair.state.healthy, BOOT_PATIENCE)
            print(f"{name}: unhealthy in {noticed:.0f} s, back in {time.monotonic() - lifted:.0f} s")
            assert greedy_texts(pair.url) == texts

        # A stop that cannot reach the worker leaves a stale rank, which the next start replaces.
        with pair.worker.unplugged():
            assert "[node-unreachable]" in pair.rig.cli.run("stop", status=1).stderr
        assert (pair.rig.head.containers(), pair.worker.containers()) == ([], [container])
        again = pair.rig.cli.run("run", RECIPE, "-d").stderr
        assert f"Stopping the earlier ranks of {RECIPE} on {pair.worker.address}." in again
        assert "Copying" not in again.replace("Copying sparkserve-demo", "")
        assert container not in pair.worker.containers() and greedy_texts(pair.url) == texts
