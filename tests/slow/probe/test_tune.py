"""`tune` on the real engine. Run with -s to see its output."""

import signal
import subprocess

import requests

from tests.support.serving import Cli, assert_chats

# So small a cache holds 4,096 tokens and not 8,192, which without the memory check only the boot finds out.
CACHE = ("--", "--kv-cache-memory-bytes=256M")
SMALL = ("--prompt-tokens=128", "--output-tokens=16", "--runs=3")


def assert_is_the_first(url):
    assert requests.get(f"{url}/v1/models", timeout=60).json()["data"][0]["max_model_len"] == 4096
    assert_chats(url)


def test_three_values_of_which_one_cannot_boot_with_ctrl_c_between(tmp_path):
    places = {"DOCKER_HOST": f"unix://{tmp_path}/no-engine.sock", "SPARKSERVE_CONFIG": tmp_path}
    cli = Cli(tmp_path, **places, WARM_UP_REQUESTS="0")
    cli.env_file.write_text("MEMORY_CHECK=0\n")
    with cli.serving("demo", "--solo", "--native", *CACHE) as start:
        options = (f"--config={cli.env_file}", "--solo", f"--port={start.url.rpartition(':')[2]}", *SMALL)
        words = ("tune", "demo", "--try=MAX_MODEL_LEN=8192,2048,4096", *options)
        argv = cli.argv(*words, *CACHE)
        with subprocess.Popen(argv, env=cli.env, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            last_trial = False
            for line in process.stderr:
                print(line, end="")
                if last_trial and "starting vLLM" in line:
                    process.send_signal(signal.SIGINT)
                    last_trial = False
                last_trial |= line.startswith("Trial 3 of 3")
        assert process.returncode == 130
        assert_is_the_first(start.url)

        result = cli.run(*words, *CACHE)
        print(result.stderr, result.stdout)
        assert_is_the_first(start.url)
    assert result.stderr.count("is taken from the interrupted tuning") == 2
    ranked = [line.split("`")[1] for line in result.stdout.splitlines() if line.startswith(("| 1 ", "| 2 "))]
    assert sorted(ranked) == ["MAX_MODEL_LEN=2048", "MAX_MODEL_LEN=4096"]
    assert "Not ranked:\n\n- `MAX_MODEL_LEN=8192`: " in result.stdout and "KV cache" in result.stdout
