"""A real pair fails together and comes back unaided, with no launcher attached. `-s` prints the times."""

import time
from contextlib import contextmanager

import psutil

from tests.support.images import docker
from tests.support.serving import BOOT_PATIENCE
from tests.support.serving_pair import RECIPE, greedy_texts, idle_pair, serving_pair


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
                # The head names the cause once its engine has stopped and it has heard the workers out.
                pair.until(lambda: "error: rank 1" in pair.rig.cli.run("status").stderr, 90)
            lifted = time.monotonic()
            pair.until(lambda: pair.state.healthy, BOOT_PATIENCE)
            print(f"{name}: unhealthy in {noticed:.0f} s, back in {time.monotonic() - lifted:.0f} s")
            assert greedy_texts(pair.url) == texts


def test_a_rank_that_stop_could_not_reach_is_replaced_by_the_next_start(base_image, demo_image):
    with idle_pair(base_image) as pair:
        cli, worker = pair.rig.cli, pair.worker

        def start():
            """A boot that is given up at once leaves both containers, and spares the test the engine."""
            said = cli.run("run", RECIPE, "-d", "-e", "BOOT_TIMEOUT=1", status=1).stderr
            assert "[boot-timeout]" in said
            return said

        assert f"Instruct to {worker.address}" in start()
        (stale,) = worker.containers()
        with worker.unplugged():
            assert "[node-unreachable]" in cli.run("stop", status=1).stderr
        assert (pair.rig.head.containers(), worker.containers()) == ([], [stale])
        assert "rank 1" in cli.run("status").stdout

        said = start()
        assert f"Stopping the earlier ranks of {RECIPE} on {worker.address}." in said
        assert f"Instruct to {worker.address}" not in said
        assert worker.containers() not in ([], [stale])
        cli.run("stop")
        assert pair.rig.head.containers() == worker.containers() == []
        assert "Nothing is running" in cli.run("status").stderr
