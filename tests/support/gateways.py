"""A real gateway in the background, and servers for it to adopt."""

import json
import random
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import requests

from sparkserve.base.files import holding
from sparkserve.protocol.record import Record, write_record
from sparkserve.protocol.state import LOCK_FILE, STATE_FILE, State
from sparkserve.recipes.schema import Recipe, Weights
from tests.support.serving import can_listen
from tests.support.supervised import eventually

KEY = "key-7be20c41"


class Gateway:
    def __init__(self, cli, *words, key=KEY):
        # Below the ports that the kernel hands out, since the models get the next ones.
        self.port = next(filter(can_listen, random.SystemRandom().sample(range(20000, 32000), 50)))
        self.cli, self.url = cli, f"http://127.0.0.1:{self.port}"
        self.words = (
            *words,
            f"--port={self.port}",
            f"--config={cli.env_file}",
            *([f"-eAPI_KEY={key}"] if key else []),
        )
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def start(self):
        return self.cli.run("gateway", "-d", *self.words)

    def __enter__(self):
        self.printed = self.start().stdout
        return self

    def __exit__(self, *_):
        self.cli.run("gateway", "--stop")
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return (self.cli.state / ".gateway/gateway.log").read_text()

    @property
    def process(self):
        return psutil.Process(json.loads((self.cli.state / ".gateway/record.json").read_text())["pid"])

    def request(self, method, path, headers=None, **options):
        headers = {**self.headers, **(headers or {})}
        return requests.request(method, self.url + path, headers=headers, **{"timeout": 600, **options})

    def chat(self, model, path="/v1/chat/completions", **more):
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "model": model, **more}
        return self.request("POST", path, json=body, stream=bool(more.get("stream")))

    def models(self):
        return {model["name"]: model for model in self.request("GET", "/gateway/state").json()["models"]}

    def wait_for(self, name, **wanted):
        eventually(
            lambda: wanted.items() <= self.models()[name].items(), 180, lambda: f"{self.models()}\n{self.log}"
        )


@contextmanager
def running_as(state_root, name, url, models, bind_address="127.0.0.1"):
    """Make a server that the test runs look like a recipe that is ready, as a supervisor would."""
    folder, now = Path(state_root, name), time.time()
    port = int(url.rpartition(":")[2])
    with holding(folder / LOCK_FILE, lambda: None):
        recipe = Recipe(format=1, model=Weights(repo=f"org/{name}"))
        argv = ("vllm", "serve", f"org/{name}", "--max-model-len", "32768")
        facts = {"identity": "", "nodes": (), "env": {}, "fingerprint": "", "versions": {}}
        write_record(folder, Record(mode="native", url=url, argv=argv, recipe=recipe, **facts))
        state = State(
            name, status="ready", status_since=now, bind_address=bind_address, port=port, models=list(models)
        )
        state.memory_floor_mib = 512
        (folder / STATE_FILE).write_text(json.dumps(state.as_json()))
        yield folder
