"""The recipe demo-2x on two real nodes, started as a user would start it."""

from contextlib import contextmanager
from dataclasses import dataclass

import requests

from sparkserve.protocol.state import read_state
from tests.support.images import docker
from tests.support.real_nodes import RealNode, Rig, rig_of_nodes
from tests.support.serving import DEMO_MODEL, Cli
from tests.support.supervised import eventually

RECIPE = "demo-2x"
KEY = "a key with $igns"
PROMPTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, a robot")


def greedy_texts(url):
    with requests.Session() as session:
        session.trust_env = False
        body = {"model": DEMO_MODEL, "prompt": PROMPTS, "temperature": 0, "max_tokens": 16}
        reply = session.post(
            f"{url}/v1/completions", json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=300
        )
    assert reply.ok, reply.text
    return [choice["text"] for choice in reply.json()["choices"]]


@dataclass
class Pair:
    rig: Rig
    worker: RealNode
    output: str = ""

    @property
    def url(self):
        return f"http://{self.rig.head.address}:8000"

    @property
    def state(self):
        return read_state(self.rig.cli.state / RECIPE)

    def health(self):
        return docker("inspect", "--format={{.State.Health.Status}}", *self.rig.head.containers())

    def until(self, condition, timeout):
        return eventually(
            condition, timeout, lambda: self.rig.cli.run("logs", "--tail=60", status=None).stdout
        )


@contextmanager
def idle_pair(base_image):
    with rig_of_nodes(base_image) as rig:
        Cli(rig.root).run("download", "demo")  # the nodes have no way to the Hub
        pair = Pair(rig, rig.worker("worker"))
        rig.cli.env_file.write_text(
            f"CLUSTER_NODES={rig.head.address},{pair.worker.address}\n"
            f"BIND_ADDRESS={rig.head.address}\nAPI_KEY='{KEY}'\n"
        )
        try:
            yield pair
        finally:
            if left := rig.head.containers() + pair.worker.containers():
                docker("rm", "--force", "--volumes", *left)


@contextmanager
def serving_pair(base_image, *flags):
    with idle_pair(base_image) as pair:
        cli = pair.rig.cli
        started = cli.run("run", RECIPE, "-d", *flags, status=None, timeout=1500)
        pair.output = started.stdout + started.stderr
        assert started.returncode == 0, pair.output + cli.run("logs", "--tail=80", status=None).stdout
        yield pair
