"""The demo on a machine where no Docker engine answers."""

import json
import shlex
import subprocess

from tests.support.serving import assert_chats


def test_it_says_why_it_runs_natively_and_serves(demo_start):
    assert "Running natively, without a container: no Docker engine answers" in demo_start.result.stderr
    assert_chats(demo_start.url)


def test_the_printed_curl_line_works(demo_start):
    ready, curl = demo_start.result.stdout.splitlines()
    assert ready == f"demo is ready at {demo_start.url}/v1"
    reply = json.loads(subprocess.run(shlex.split(curl), capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"].strip()


def test_a_second_start_leaves_the_server_alone(demo_start):
    (before,) = demo_start.cli.json("status")
    again = demo_start.cli.run("run", *demo_start.words, "--native")
    (after,) = demo_start.cli.json("status")
    assert "already running" in again.stderr and again.stdout == demo_start.result.stdout
    assert after["state"]["launch_id"] == before["state"]["launch_id"]


def test_status_and_logs_find_it(demo_start):
    (status,) = demo_start.cli.json("status")
    assert (status["recipe"], status["mode"], status["url"]) == ("demo", "native", f"{demo_start.url}/v1")
    assert status["state"]["status"] == "ready"
    assert "Application startup complete" in demo_start.cli.run("logs").stdout
