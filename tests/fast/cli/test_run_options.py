"""The options of eugr's run-recipe.sh, and the keys of its .env."""

from pathlib import Path

import pytest
import yaml

from sparkserve.cli.main import main
from sparkserve.host import compose
from tests.support.foreign import eugr, flags, parse, run
from tests.support.planning import codes, only, plan


@pytest.mark.parametrize(
    ("words", "flag", "value"),
    [
        ("--tp 2", "--tensor-parallel-size", "2"),
        ("-tp 2", "--tensor-parallel-size", "2"),
        ("-tp=2", "--tensor-parallel-size", "2"),
        ("--tensor-parallel-size 2", "--tensor-parallel-size", "2"),
        ("-pp 2", "--pipeline-parallel-size", "2"),
        ("-dp 2", "--data-parallel-size", "2"),
        ("-ep", "--enable-expert-parallel", ""),
        ("--gpu-memory 0.5", "--gpu-memory-utilization", "0.5"),
        ("--gpu_mem=0.5", "--gpu-memory-utilization", "0.5"),
        ("--max-model-len -1", "--max-model-len", "auto"),
        ("-o max_model_len=8", "--max-model-len", "8"),
        ("--served-model-name a b --no-ray", "--served-model-name", "a b"),
        ("-cc.mode 0 --setup", "--compilation-config", '{"mode": 0}'),
        ("--head-port 2000 --tp 2", "--master-port", "2000"),
    ],
)
def test_spellings(tmp_path, words, flag, value):
    result = run(tmp_path, "qwen3-4b", "-n", "a,b", *words.split())
    assert (result.ok, flags(result)[flag]) == (True, value)


def test_vllms_options_may_stand_before_the_recipe():
    args = parse("--served-model-name", "x", "--enforce-eager", "demo", "-d", "-j4", "--", "-d")
    assert (args.recipe, args.daemon, args.jobs) == ("demo", True, 4)
    assert args.passthrough == ["--served-model-name", "x", "--enforce-eager", "-d"]


@pytest.mark.parametrize(
    "words", ["--dryrun", "--ray --no-ray", "-p 80", "-v /a", "-j 0", "--nccl-debug loud", "--port"]
)
def test_bad_usage(words):
    with pytest.raises(SystemExit, match="2"):
        parse("demo", *words.split())


@pytest.mark.parametrize(
    ("words", "code", "level", "advice"),
    [
        (["--ray"], "no-ray", "warning", "own executor"),
        (["--earlyoom"], "eugr-option", "warning", "MEMORY_GUARD_MIB"),
        (["--earlyoom-args", "-M 1"], "eugr-option", "error", "MEMORY_GUARD_MIB"),
        (["--apply-vllm-pr", "1"], "eugr-option", "error", "--apply-mod"),
        (["--keep-entrypoint"], "eugr-option", "error", "image.command"),
        (["--mem-swap-limit-gb", "9"], "eugr-option", "error", "--mem-limit-gb"),
        (["-v", "/no/such/folder:/x"], "bad-volume", "error", "/no/such/folder"),
        (["-p", "9000:9000"], "bad-publish", "error", "-p 9000:8000"),
        (["-p", "0.0.0.0:9000:8000"], "open-port", "warning", "(-p)"),
        (["-o", "tokens=1"], "unused-option", "error", "-e NAME=VALUE"),
        (["--no-such-flag"], "unknown-flag", "error", "--no-such-flag"),
    ],
)
def test_options_with_a_finding(tmp_path, words, code, level, advice):
    assert advice in only(run(tmp_path, "demo", *words), code, level)


def test_a_default_can_be_replaced(tmp_path):
    recipe = eugr(
        "vllm serve org/model --seed {n} -sc '{spec}'", defaults="""{n: 1, spec: '{"method": "mtp"}'}"""
    )
    found = flags(run(tmp_path, recipe, "-o", "n=2", "-o", "spec.num_speculative_tokens=3"))
    assert (found["--seed"], found["--speculative-config"]) == (
        "2",
        '{"method":"mtp","num_speculative_tokens":3}',
    )
    only(run(tmp_path, recipe, "-o", "m=2"), "unused-option")


def test_container_options_reach_compose(tmp_path):
    words = [
        "-p",
        "9000:8000",
        "-v",
        f"{tmp_path}:/data:ro",
        "-v",
        "named:/more",
        "--name",
        "vllm_node",
        "-j",
        "3",
    ]
    words += ["--non-privileged", "--mem-limit-gb", "2", "--no-cache-dirs", "--nccl-debug", "info"]
    launch = run(tmp_path, "demo", *words).accepted()
    site = compose.Site("1:1", Path("/hf"), Path("/hf/hub"), Path("/state"))
    text = compose.override(launch, launch.nodes[0], "image", "id", site)
    service = yaml.safe_load(text.replace("!reset ", ""))["services"]["demo"]
    assert (launch.url, launch.listen) == ("http://127.0.0.1:9000", ("0.0.0.0", 8000))
    assert service["ports"] == [{"host_ip": "127.0.0.1", "published": "9000", "target": 8000}]
    assert (service["network_mode"], service["container_name"], service["mem_limit"]) == (
        "bridge",
        "vllm_node",
        2**31,
    )
    assert service["volumes"][1:] == [
        {"type": "volume", "target": "/cache/compile"},
        {"type": "bind", "source": str(tmp_path), "target": "/data", "read_only": True},
        {"type": "volume", "source": "named", "target": "/more", "read_only": False},
    ]
    assert (
        service["environment"].items() >= {"MAX_JOBS": "3", "MAKEFLAGS": "-j3", "NCCL_DEBUG": "INFO"}.items()
    )


def test_eugrs_env_keys(tmp_path):
    env = "CLUSTER_NODES=b,a\nLOCAL_IP=a\nETH_IF=eth9\nCONTAINER_NAME=node\nCONTAINER_HF_TOKEN=hf_secret\n"
    env += "CONTAINER_ONE=env\nCONTAINER_TWO=env\nCONTAINER_THREE=env\nCOPY_HOSTS=b\n"
    result = run(tmp_path, eugr(more="env: {TWO: recipe, THREE: recipe}"), "-e", "THREE=option", env=env)
    assert "COPY_HOSTS" in only(result, "unused-setting", "warning")
    head = result.launch.nodes[0]
    assert (head.address, result.launch.container.name) == ("a", "node")
    names = ("ONE", "TWO", "THREE", "HF_TOKEN", "GLOO_SOCKET_IFNAME", "NAME", "CONTAINER_ONE")
    assert list(map(head.env.get, names)) == ["env", "recipe", "option", "hf_secret", "eth9", None, None]


def test_eugrs_shell_variables(tmp_path):
    shell = {"CUTE_DSL_ARCH": "sm_121a", "LOCAL_IP": "", "CONTAINER_NAME": "toolbox"}
    assert plan(tmp_path, inherited=shell).accepted().container.name is None
    assert codes(plan(tmp_path, inherited=shell | {"VLLM_SPARK_EXTRA_DOCKER_ARGS": "-v a:b"})) == [
        "eugr-variable"
    ]


def test_list_and_show_env_start_nothing(tmp_path, capsys):
    (tmp_path / "env").write_text("PORT=9000\nCONTAINER_HF_TOKEN=hf_secret\n")
    assert main(["run", "--show-env", "--config", str(tmp_path / "env")]) == 0
    assert capsys.readouterr().out == "PORT=9000\nCONTAINER_HF_TOKEN=<redacted>\n"
    assert main(["run", "-l"]) == 0
    assert "gpt-oss-120b" in capsys.readouterr().out
