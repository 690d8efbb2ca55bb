"""`connect`, `top` and `status`, beside a gateway and its servers."""

import tomllib

import pytest

from tests.support.gateways import KEY, running_as
from tests.support.serving import Cli, free_port


def test_connect_names_the_gateway_and_the_servers_own_context(adopting):
    done = adopting.cli.run("connect", "codex", "right")
    config = tomllib.loads(done.stdout)
    assert (config["model"], config["model_context_window"]) == ("right", 65536)
    assert config["model_providers"]["sparkserve"]["base_url"] == f"{adopting.url}/v1"
    assert "ssh -N -L" in done.stderr and "[no-tools]" in done.stderr and KEY not in done.stdout + done.stderr


def test_connect_gives_the_address_that_the_user_came_by_for_a_server_on_all(adopting, tmp_path):
    cli = Cli(tmp_path, SSH_CONNECTION="192.0.2.9 50000 192.0.2.1 22")
    assert "[not-running]" in cli.run("connect", "python", status=1).stderr
    with (
        adopting.servers["left"].serving() as url,
        running_as(cli.state, "one", url, ["org/Left"], bind_address="0.0.0.0"),
    ):
        printed = cli.run("connect", "python").stdout
    assert f'base_url="{url.replace("127.0.0.1", "192.0.2.1")}/v1"' in printed and '"org/Left"' in printed


@pytest.mark.parametrize("command", ["status", "top"])
def test_status_and_top_give_the_same_figures(adopting, command):
    (entry,) = adopting.cli.json(command, "left")
    assert (entry["model"], entry["figures"]["kv_tokens"], entry["figures"]["running"]) == (
        "org/Left",
        26112,
        0,
    )
    assert entry["figures"]["decode_tok_s"] > 0 and entry["figures"]["draft_acceptance"] is None
    (node,) = entry["memory"]
    assert node["floor_bytes"] == 512 << 20 and 0 < node["available_bytes"] < node["total_bytes"]
    printed = adopting.cli.run(command).stdout
    assert printed.count("25% of 26,112 tokens in use") == 2 and "stops the engine below 512.0 MiB" in printed


def test_a_server_without_metrics_is_a_warning(tmp_path):
    cli = Cli(tmp_path)
    with running_as(cli.state, "mute", f"http://127.0.0.1:{free_port()}", ["mute"]):
        (entry,) = cli.json("status")
    assert entry["figures"] is None and [found["code"] for found in entry["findings"]] == ["no-figures"]
