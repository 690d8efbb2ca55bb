"""Starts and stops: the real gateway, launcher and supervisor, with the scripted engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from sparkserve.protocol.state import read_state
from tests.support.gateways import Gateway
from tests.support.scripted_native import ScriptedNative
from tests.support.supervised import eventually

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
ROOM_FOR_ONE = "--memory=3G"


class Machine(ScriptedNative):
    def add(self, name, *boots):
        (self.folder / name).mkdir()
        env = {"SCRIPTED_ENGINE": json.dumps(boots or [{}]), "SCRIPTED_ENGINE_DIR": str(self.folder / name)}
        path = self.write_recipe(name, self.model)
        path.write_text(path.read_text() + f"args: {{kv-cache-memory-bytes: 64M}}\nenv: {json.dumps(env)}\n")
        return path

    def boots(self, name):
        return len(list((self.folder / name).glob("boot-*.json")))

    def is_ready(self, name):
        return bool((state := read_state(self.cli.state / name)) and state.healthy)

    def set_mode(self, name, mode):
        port = read_state(self.cli.state / name).port
        requests.post(f"http://127.0.0.1:{port}/script", json={"mode": mode}, timeout=30).raise_for_status()


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    machine.cli.run("stop")


def test_models_take_turns_and_outlive_the_gateway(machine):
    with (
        Gateway(machine.cli, machine.add("a"), machine.add("b"), "--native", ROOM_FOR_ONE) as gateway,
        ThreadPoolExecutor(50) as pool,
    ):
        assert [reply.status_code for reply in pool.map(gateway.chat, ["a"] * 50)] == [200] * 50
        assert machine.boots("a") == 1 and gateway.log.count("Starting a") == 1

        # A request in flight holds its model up, and later ones for it wait behind the other model's.
        machine.set_mode("a", "hang")
        held = pool.submit(gateway.chat, "a")
        gateway.wait_for("a", in_flight=1)
        with gateway.chat("b", stream=True) as stream:
            lines = stream.iter_lines(1)
            assert next(lines).startswith(b': "b: ')
            gateway.wait_for("a", status="draining")
            late = pool.submit(gateway.chat, "a")
            gateway.wait_for("a", waiting=1, in_flight=1)
            assert machine.boots("b") == 0 and machine.is_ready("a")
            machine.set_mode("a", "ok")
            assert held.result().ok and b"Paris" in b"".join(lines)
        assert late.result().ok
        assert (machine.boots("a"), machine.boots("b"), machine.is_ready("b")) == (2, 1, False)

        process = gateway.process
        process.kill()
        eventually(lambda: not process.is_running() or process.status() == "zombie")
        assert machine.is_ready("a")
        gateway.start()
        assert gateway.chat("a").ok and machine.boots("a") == 2

        # One that is stopped behind its back is started again.
        machine.cli.run("stop", "a")
        assert gateway.chat("a").ok and machine.boots("a") == 3
    assert machine.is_ready("a")


def test_a_failed_start_is_told_and_not_repeated_and_an_idle_model_stops(machine):
    recipe = machine.add("bad", {"say": OUT_OF_MEMORY, "exit": 1}, {})
    with Gateway(machine.cli, recipe, "--native", "--idle=1s", "-eMAX_RESTARTS=0") as gateway:
        assert "gpu-out-of-memory" in gateway.chat("bad", "/v1/messages", stream=True).text
        for reply in (gateway.chat("bad"), gateway.chat("bad", stream=True)):
            assert reply.status_code == 503 and 0 < int(reply.headers["Retry-After"]) <= 60
            assert reply.json()["error"]["code"] == "gpu-out-of-memory" and "Fix: " in reply.text
        assert machine.boots("bad") == 1 and gateway.models()["bad"]["status"] == "failed"
        log = gateway.request("GET", "/gateway/models/bad/log").json()
        assert OUT_OF_MEMORY in log["boot"] and log["findings"][0]["code"] == "gpu-out-of-memory"

        assert gateway.request("POST", "/gateway/models/bad/start").status_code == 202
        eventually(lambda: "Stopping bad: it has been idle" in gateway.log, explain=lambda: gateway.log)
        gateway.wait_for("bad", status="stopped")
        assert machine.boots("bad") == 2 and not machine.is_ready("bad")


def test_a_kept_model_stays_and_a_start_can_be_cancelled(machine):
    kept, slow = machine.add("kept"), machine.add("slow", {"stall": "Loading model"})
    words = (slow, "--keep", kept, "--native", "--idle=1s", ROOM_FOR_ONE)
    with Gateway(machine.cli, *words) as gateway, ThreadPoolExecutor(1) as pool:
        gateway.wait_for("kept", status="ready")
        refusal = gateway.chat("slow").json()["error"]
        assert refusal["code"] == "no-room" and "may not stop kept" in refusal["message"]
        assert machine.is_ready("kept") and machine.boots("kept") == 1

        gateway.request("POST", "/gateway/models/kept/stop")
        waiting = pool.submit(gateway.chat, "slow")
        eventually(
            lambda: "loading weights" in gateway.models()["slow"]["progress"], explain=lambda: gateway.log
        )
        gateway.request("POST", "/gateway/models/slow/stop")
        assert waiting.result().json()["error"]["code"] == "cancelled"
        gateway.wait_for("slow", status="stopped")
        assert not read_state(machine.cli.state / "slow").alive
