"""A foreign recipe's keys, nodes, secrets and conversion."""

import json

import pytest
import yaml

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.container.prepare import pinned
from sparkserve.host import fetch
from sparkserve.protocol.spec import NodeSpec
from sparkserve.weights.needs import weights_of
from tests.support.foreign import USUAL, eugr, flags, run
from tests.support.mock_hub import REPO, MockHub
from tests.support.planning import codes, only, plan

TP = "--tensor-parallel-size"
RAY = USUAL + " --distributed-executor-backend=ray"
SOLO = USUAL.replace(" -tp {tensor_parallel}", "")


def test_one_node_drops_to_one_gpu_and_several_use_vllms_own_executor(tmp_path):
    recipe = eugr(RAY + """ -sc '{{"method": "mtp", "draft_tensor_parallel_size": {tensor_parallel}}}'""")
    solo = plan(tmp_path, recipe)
    assert "drops from 2" in only(solo, "solo", "warning")
    assert flags(solo)[TP] == "1"
    assert json.loads(flags(solo)["--speculative-config"])["draft_tensor_parallel_size"] == 1

    pair = plan(tmp_path, recipe, e={"CLUSTER_NODES": "a,b"})
    only(pair, "no-ray", "warning")
    assert (flags(pair, 1)[TP], flags(pair, 1)["--node-rank"]) == ("2", "1")
    assert "--distributed-executor-backend" not in flags(solo) | flags(pair)
    assert len(plan(tmp_path, recipe, assume_nodes=True).accepted().nodes) == 2


@pytest.mark.parametrize("key", ["cluster_only: true", "min_nodes: 2", "mode: cluster"])
def test_a_cluster_recipe_refuses_one_node(tmp_path, key):
    result = plan(tmp_path, eugr(more=key), solo=True)
    assert "cluster_only" in only(result, "too-few-nodes")
    assert flags(result)[TP] == "1"


def test_a_solo_recipe_refuses_nodes_named_for_it(tmp_path):
    recipe = eugr(SOLO, "solo_only: true")
    assert "solo_only" in only(run(tmp_path, recipe, "-n", "a,b"), "too-many-nodes")
    assert len(run(tmp_path, recipe, env="CLUSTER_NODES=a,b").accepted().nodes) == 1


def test_our_own_pair_drops_to_one_gpu_if_the_weights_fit(tmp_path):
    recipe = (
        "format: 1\nmodel: {repo: a/b, size_gb: SIZE_GB}\nnodes: 2\nsettings: {TENSOR_PARALLEL_SIZE: 2}\n"
    )
    small = recipe.replace("SIZE_GB", "50")
    assert flags(plan(tmp_path, small, solo=True))[TP] == "1"
    assert codes(plan(tmp_path, small, solo=True)) == ["solo"]
    assert codes(plan(tmp_path, small)) == ["too-few-nodes"]
    assert "too-few-nodes" in codes(plan(tmp_path, small + "cluster_only: true\n", solo=True))
    assert "weights-do-not-fit" in codes(plan(tmp_path, recipe.replace("SIZE_GB", "150"), solo=True))


def test_a_size_that_the_catalogue_knows_is_used(tmp_path):
    recipe = eugr().replace("org/model", "deepseek-ai/DeepSeek-V4-Flash-0731")
    assert codes(plan(tmp_path, recipe)) == ["solo", "weights-do-not-fit"]


def test_null_collections_and_odd_keys(tmp_path):
    more = "env:\nmods:\nbuild_args:\ncluster_only:\nmodds: [x]\nname: a\nname: b\n"
    result = plan(tmp_path, eugr("vllm serve org/model", more, defaults=""))
    assert (result.ok, codes(result)) == (True, ["duplicate-key", "unknown-key"])
    assert flags(result) == {"--gpu-memory-utilization": "0.7", "--host": "127.0.0.1", "--port": "8000"}


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ("post_commands: [curl x]", "host-hook"),
        ("pre_exec: [pip install x]", "needs-shell"),
        ("runtime: trtllm", "other-engine"),
        ("env: {A: }", "empty-env"),
        ("env: {PATH: '/x:$PATH'}", "unexpanded-env"),
        ("env: {CUTE_DSL_ARCH: sm_120}", "wrong-arch"),
        ("mods: {a: b}", "bad-recipe"),
        ("min_nodes: many", "bad-recipe"),
        ("include: '@registry/base'", "bad-include"),
        ("include: mine", "bad-include"),
    ],
)
def test_keys_that_are_refused(tmp_path, more, code):
    assert "line 7" in only(plan(tmp_path, eugr("vllm serve org/model", more)), code)


def test_the_files_own_host_is_kept_with_a_warning(tmp_path):
    recipe = eugr("vllm serve org/model --host 0.0.0.0")
    only(plan(tmp_path, recipe), "open-port", "warning")
    assert flags(run(tmp_path, recipe, "--host", "127.0.0.1"))["--host"] == "127.0.0.1"


def test_the_users_share_does_not_count_as_the_recipes_own(tmp_path):
    only(run(tmp_path, eugr(SOLO), "--gpu-mem", "0.95"), "high-memory")


def test_a_share_in_gigabytes(tmp_path):
    command = "vllm serve org/model --gpu-memory-utilization-gb {gpu_memory_utilization}"
    recipe = eugr(command, defaults="{gpu_memory_utilization: 108}", container="theirs")

    def memory(*words):
        result = run(tmp_path, recipe, *words)
        return result.ok, {name[13:]: value for name, value in flags(result).items() if "memory" in name}

    assert memory() == (True, {"utilization-gb": "108"})
    assert memory("--gpu-mem", "100") == (True, {"utilization-gb": "100"})
    assert memory("--gpu-mem", "0.5") == (True, {"utilization": "0.5"})
    assert memory("--gpu-mem", "130") == (False, {"utilization-gb": "130"})


def test_a_recipe_without_a_command(tmp_path):
    defaults = {"tensor_parallel": 1, "enforce_eager": True, "enable_prefix_caching": False, "nonsense": 1}
    defaults |= {"speculative_config": {"model": "org/draft"}, "served_model_name": "short", "seed": None}
    result = plan(
        tmp_path, yaml.safe_dump({"model": "org/model", "model_revision": "v1", "defaults": defaults})
    )
    assert "nonsense" in only(result, "unknown-key", "warning")
    expected = {TP: "1", "--enforce-eager": "", "--no-enable-prefix-caching": "", "--revision": "v1"}
    assert flags(result).items() >= (expected | {"--served-model-name": "short"}).items()
    launch = result.launch
    assert [each.repo for each in weights_of(launch.recipe, launch.nodes[0].argv)] == [
        "org/model",
        "org/draft",
    ]


def test_includes_and_overrides(tmp_path):
    layers = "overrides:\n- {when: {nodes: {gte: 2}}, defaults: {max_model_len: 2}}\n"
    (tmp_path / "base.yaml").write_text(eugr(more=layers + "env: {A: a, B: b}", version=2))
    recipe = (
        "include: base\ndefaults: {port: 9000}\nenv: {A: , C: '{config.port}'}\noverrides:\n"
        "- {when: {arch: sm_121, config: {port: [1, 9000]}}, env: {D: d}}\n"
        "- {when: {arch: sm_120}, env: {E: e}}\n"
    )
    solo, pair = plan(tmp_path, recipe), plan(tmp_path, recipe, e={"CLUSTER_NODES": "a,b"})
    assert (flags(solo)["--max-model-len"], flags(pair)["--max-model-len"]) == ("4096", "2")
    assert [solo.accepted().nodes[0].env.get(name) for name in "ABCDE"] == [None, "b", "9000", "d", None]
    assert "key-not-followed" in codes(plan(tmp_path, recipe + "- {when: {moon: full}, env: {E: e}}\n"))


def test_a_key_in_the_file_is_used_and_never_shown(tmp_path):
    recipe = eugr(SOLO + " --api-key secret-one", "env: {HF_TOKEN: secret-two, WANDB_API_KEY: secret-three}")
    result = plan(tmp_path, recipe)
    node = result.accepted().nodes[0]
    assert (node.env["VLLM_API_KEY"], node.env["HF_TOKEN"], "--middleware" in node.argv) == (
        "secret-one",
        "secret-two",
        True,
    )
    assert "secret-" not in json.dumps(result.as_json()) + NodeSpec.of(result.launch, node).encode()


def test_a_key_that_the_file_asks_for_must_be_given(tmp_path):
    recipe = eugr(SOLO + " --api-key $VLLM_API_KEY", "env: {HF_TOKEN: '${HF_TOKEN}'}")
    assert "Set API_KEY" in only(plan(tmp_path, recipe), "needs-shell")
    assert plan(tmp_path, recipe, env="CONTAINER_VLLM_API_KEY=mine").accepted().api_key == "mine"


def test_the_served_name_outlives_offline_mode(tmp_path):
    def served(**settings):
        launch = plan(tmp_path, "demo", e=settings).accepted()
        argv = pinned(NodeSpec.of(launch, launch.nodes[0]), {"HF_HOME": str(tmp_path)})
        assert argv.count("--served-model-name") == 1
        return argv[argv.index("--served-model-name") + 1]

    assert served() == served(MODEL_PATH="/data/model") == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert served(SERVED_MODEL_NAME="a, b") == "a"


def test_convert_writes_our_format(tmp_path, capsys):
    source, target = tmp_path / "theirs.yaml", tmp_path / "ours.yaml"
    source.write_text(
        eugr(RAY + """ --hf-overrides '{{"a": 1}}' --api-key secret-one""", container="vllm-node")
    )
    assert main(["convert", str(source), "-o", str(target)]) == 0
    assert "secret-left-out" in capsys.readouterr().err
    written = yaml.safe_load(target.read_text())
    assert (written["image"], written["nodes"], written["settings"]["MAX_MODEL_LEN"]) == (
        "vllm-node",
        2,
        4096,
    )
    assert written["args"] == {"host": "127.0.0.1", "port": 8000, "hf-overrides": {"a": 1}}
    assert main(["convert", str(source), "-o", str(target)]) == 1
    assert main(["convert", str(target)]) == 1
    source.write_text(eugr(USUAL + "\n--seed 1"))
    assert main(["convert", str(source)]) == 1
    assert capsys.readouterr().out == ""


def test_files_as_they_come_from_a_web_page(tmp_path):
    assert plan(tmp_path, f"```yaml\n{eugr(SOLO)}```\n").findings == ()
    assert plan(tmp_path, 'format: "1"\nmodel: {repo: a/b}\n').findings == ()
    assert "line 2" in only(plan(tmp_path, eugr().replace("model: ", "model:\u00a0")), "pasted-punctuation")


def test_our_format_without_its_first_line_is_not_taken_for_sparkruns(tmp_path):
    assert "missing-key" in codes(plan(tmp_path, "model: a/b\nargs: {seed: 1}\n"))


def test_the_entrypoint_under_plain_compose_reads_a_foreign_file(tmp_path, monkeypatch, capsys):
    def check(**options):
        (tmp_path / "theirs.yaml").write_text(eugr(**options))
        status, result = main(["entrypoint", "--json"]), json.loads(capsys.readouterr().out)
        return status, sorted(
            {finding["code"] for finding in result["findings"]} & {"our-image", "needs-image"}
        )

    (tmp_path / ".env").write_text("RECIPE=theirs.yaml\nCUTE_DSL_ARCH=sm_121a\n")
    monkeypatch.chdir(tmp_path)
    assert check(container="vllm-node") == (0, ["our-image"])
    assert check(container="example.invalid/vllm") == (1, ["needs-image"])


def test_weights_that_cannot_fit_are_refused_from_the_hubs_listing(tmp_path):
    with MockHub() as hub:
        hub.publish({"config.json": b"{}", "model.safetensors": bytes(100_000)})
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "GPU_MEMORY_UTILIZATION": "0.00000001"}
        launch = plan(tmp_path, eugr().replace("org/model", REPO), e=env).accepted()
        with pytest.raises(Refusal, match="weights-do-not-fit"):
            fetch.download(launch, print)
        assert hub.downloads == []


def test_the_containers_variables_do_not_steer_the_hosts_download(tmp_path):
    result = plan(tmp_path, eugr(SOLO, "env: {HF_HOME: /root/.cache/huggingface, HF_HUB_OFFLINE: 1}"))
    assert "HF_HOME" in only(result, "key-not-followed", "warning")
    assert result.launch.nodes[0].env["HF_HUB_OFFLINE"] == "1"
    assert not result.launch.host_env.keys() & {"HF_HOME", "HF_HUB_OFFLINE"}
