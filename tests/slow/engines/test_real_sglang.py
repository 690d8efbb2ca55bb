"""The real SGLang wheel: its parser, and the demo's model served by it on the CPU, in a container."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import requests
import yaml
from uv import find_uv_bin

from sparkserve.flags import extract
from sparkserve.flags.table import SGLANG_TABLE_FILE, shipped_table
from sparkserve.image.docker import inspect
from sparkserve.protocol.state import read_state
from tests.support.gateways import KEY
from tests.support.images import docker
from tests.support.planning import plan
from tests.support.serving import BOOT_PATIENCE, DEMO_MODEL, ROOT, assert_chats
from tests.support.supervised import eventually

VERSION = shipped_table("sglang").vllm
PARSE = """
import json, runpy, sys
parser = runpy.run_path(sys.argv[1])["sglang_parser"]()
parsed = [vars(parser.parse_args(["--model-path", *argv[2:]])) for argv in json.load(sys.stdin)]
print(json.dumps(parsed, default=str))
"""
# The compiled operators need a GPU's driver. On a CPU, SGLang imports their names and calls PyTorch.
UNLOADED_OPERATORS = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    def operator(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name}")
    return operator
"""


@pytest.fixture(scope="module")
def venv():
    folder, uv = ROOT / f"build/sglang-{VERSION}", find_uv_bin()
    subprocess.run([uv, "venv", "--allow-existing", f"--python={sys.executable}", folder], check=True)
    wheels = ["--only-binary=:all:", "--prerelease=allow", f"sglang=={VERSION}"]
    subprocess.run([uv, "pip", "install", f"--python={folder}/bin/python", *wheels], check=True)
    return folder


@pytest.fixture
def image(venv, base_image, tmp_path):
    """It is kept, like the demo's: Docker's build cache would hold its 10 GB after each run anyway."""
    if inspect("image", name := f"sparkserve-test-sglang:{VERSION}"):
        return name
    (site,) = venv.glob("lib/python*/site-packages")
    (operators := tmp_path / "operators.py").write_text(UNLOADED_OPERATORS)
    inside = Path("/opt/sglang", site.relative_to(venv))
    mounts = [f"--volume={site}:{inside}:ro", f"--volume={operators}:{inside}/sgl_kernel/__init__.py:ro"]
    script = "python3 -m venv --without-pip /opt/sglang && tar -c --exclude=./proc --exclude=./sys -C / ."
    command = ["docker", "run", "--rm", "--log-driver=none", "--network=none", *mounts, base_image]
    with subprocess.Popen([*command, "sh", "-c", script], stdout=subprocess.PIPE) as files:
        docker("import", "--change=ENV PATH=/opt/sglang/bin:/usr/bin:/bin", "-", name, stdin=files.stdout)
    assert files.returncode == 0
    return name


def test_the_shipped_table_is_its_parsers(venv):
    printed = subprocess.check_output(
        [venv / "bin/python", "-P", extract.__file__, extract.SGLANG], text=True
    )
    assert printed == SGLANG_TABLE_FILE.read_text()


def test_its_parser_accepts_every_ranks_command(venv, tmp_path):
    nodes = plan(tmp_path, "deepseek-v4.1-flash-sglang-4x", env="CLUSTER_NODES=a,b,c,d\n").accepted().nodes
    printed = subprocess.check_output(
        [venv / "bin/python", "-c", PARSE, extract.__file__],
        input=json.dumps([node.argv for node in nodes]),
        text=True,
    )
    names = ("node_rank", "nnodes", "tp_size", "dist_init_addr", "context_length", "mem_fraction_static")
    assert [[parsed[name] for name in names] for parsed in json.loads(printed.splitlines()[-1])] == [
        [rank, 4, 4, "a:29503", 1048576, 0.8] for rank in range(4)
    ]


def test_it_serves_behind_the_key_and_comes_back_after_a_crash(owner, image):
    recipe = yaml.safe_load((ROOT / "recipes/demo.yaml").read_text())
    recipe = {key: recipe[key] for key in ("format", "model", "device", "capabilities")} | {
        "engine": "sglang",
        "image": {"name": image, "weights_env": ["THEIR_WEIGHTS"]},
        "settings": {"MAX_MODEL_LEN": 4096},
        "args": {
            "device": "cpu",
            "attention-backend": "torch_native",
            "dtype": "float32",
            "max-total-tokens": "8Ki",
        },
        # With an address of its own, SGLang does not look for one by a route to the internet.
        "env": {"SGLANG_USE_CPU_ENGINE": 1, "SGLANG_HOST_IP": "127.0.0.1", "OMP_WAIT_POLICY": "PASSIVE"},
    }
    owner.recipe.write_text(yaml.safe_dump(recipe))
    owner.env_file.write_text(f"{owner.env_file.read_text()}API_KEY={KEY}\nRESTART_DELAY=1\n")
    folder, owner.env["API_KEY"] = owner.state / owner.recipe.stem, KEY

    with owner.serving(owner.recipe) as start:
        assert_chats(start.url, KEY)
        assert {"weights", "kv-cache", "server"} <= read_state(folder).times.keys()
        routes = requests.get(
            f"{start.url}/openapi.json", headers={"Authorization": f"Bearer {KEY}"}, timeout=60
        )
        paths = {*routes.json()["paths"], "/metrics", "/openapi.json"}
        assert {"/generate", "/health_generate"} <= paths
        statuses = {path: requests.get(start.url + path, timeout=60).status_code for path in paths}
        assert {path for path, status in statuses.items() if status != 401} == {"/health"}
        processes = docker("top", owner.container, "-o", "pid,args")
        log = owner.run("logs").stdout
        assert KEY not in processes + log
        assert "Phase: starting SGLang" in log and "starting vLLM" not in log

        refused = owner.run("run", owner.recipe, "--dry-run", "--", "--enforce-eager", status=1)
        assert f"SGLang {VERSION} has no flag" in refused.stdout + refused.stderr
        assert owner.json("smoke")["passed"]
        owner.run("bench", "--prompt-tokens=64", "--output-tokens=8", "--concurrency=1", "--runs=1")
        (activity,) = owner.json("top")
        assert (activity["model"], activity["figures"]["kv_tokens"]) == (DEMO_MODEL, 8192)

        (scheduler,) = (line.split()[0] for line in processes.splitlines() if "sglang::scheduler" in line)
        scheduler = psutil.Process(int(scheduler))
        assert "snapshots" in scheduler.parent().environ()["THEIR_WEIGHTS"]
        scheduler.kill()
        eventually(lambda: (state := read_state(folder)).boots == 2 and state.healthy, BOOT_PATIENCE)
        assert_chats(start.url, KEY)
