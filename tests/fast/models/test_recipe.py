"""A model's name in place of a recipe's, and the recipe that is made for it."""

import pytest
import yaml

from sparkserve.cli.main import main
from sparkserve.flags.table import locked_table
from sparkserve.models.description import of_folder
from sparkserve.models.parsers import BY_MARKS, BY_TYPE, OWN_THOUGHTS, choose_parsers
from sparkserve.models.table import model_table
from sparkserve.plan.launch import flag_value
from sparkserve.recipes.catalogue import recipe_name
from sparkserve.recipes.model_names import NamedModel, named_model
from tests.support.described_models import BERT, HERMES, LLAMA_70B, QWEN3_8B, errors, reported, write_model


@pytest.mark.parametrize(
    ("typed", "revision"),
    [
        ("Org/My-1.5B", None),
        (" Org/My-1.5B/ ", None),
        ("Org--My-1.5B", None),
        ("Org/My-1.5B@refs/pr/3", "refs/pr/3"),
        ("hf://Org/My-1.5B", None),
        ("hf.co/Org/My-1.5B.git", None),
        ("https://huggingface.co/Org/My-1.5B?library=vllm", None),
        ("https://huggingface.co/Org/My-1.5B/blob/v2/config.json", "v2"),
    ],
)
def test_each_spelling_of_a_repository_names_one_server(typed, revision):
    assert named_model(typed) == NamedModel("Org/My-1.5B", revision)
    assert recipe_name(typed) == "Org--My-1.5B"


@pytest.mark.parametrize(
    "typed", ["demo", "recipes/demo", "recipes/dmeo", "a/b.yaml", "mine/own", "@a/b", ""]
)
def test_a_recipes_name_or_path_is_no_model(tmp_path, typed):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/own.yaml").touch()
    assert named_model(typed) is None


def new(capsys, folder, *words):
    assert main(["new", str(folder), *words]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_new_writes_what_run_would_start(tmp_path, capsys):
    folder = write_model(tmp_path / "My Model: #1 {{x}}", QWEN3_8B)
    assert main(["new", str(folder), "-o", "mine.yaml"]) == 0
    _, direct = reported(capsys, "run", folder, "--dry-run")
    status, written = reported(capsys, "run", "mine.yaml", "--dry-run")
    assert (status, written["nodes"]) == (0, direct["nodes"])
    argv = direct["nodes"][0]["argv"]
    assert argv[2] == str(folder)
    assert flag_value(argv, "--served-model-name") == direct["recipe"] == recipe_name(str(folder))
    assert (flag_value(argv, "--max-model-len"), flag_value(argv, "--tool-call-parser")) == (
        "40960",
        "hermes",
    )
    assert main(["new", str(folder), "-o", "mine.yaml"]) == 1
    assert "[file-exists]" in capsys.readouterr().err


def test_the_context_is_shortened_and_nodes_are_added_until_it_fits(tmp_path, capsys):
    tight = new(capsys, write_model(tmp_path / "tight", LLAMA_70B, gb=88))
    # 0.85 of 121.69 GiB, less 82 of weights and 9 of vLLM's own, at 320 KiB a token.
    assert (tight["settings"]["MAX_MODEL_LEN"], tight["settings"]["GPU_MEMORY_UTILIZATION"]) == (39936, 0.85)
    large = write_model(tmp_path / "large", LLAMA_70B, gb=141)
    assert new(capsys, large)["nodes"] == 2
    assert errors(reported(capsys, "run", large, "--dry-run")[1]) == ["weights-do-not-fit"]
    status, plan = reported(capsys, "run", large, "--dry-run", "-n", "192.0.2.1,192.0.2.2")
    assert (status, len(plan["nodes"])) == (0, 2)


@pytest.mark.parametrize(
    ("config", "files", "capabilities"),
    [
        (QWEN3_8B, {}, ["chat", "knowledge", "tools", "json-schema", "recall"]),
        (QWEN3_8B, {"gb": 1}, ["chat", "json-schema"]),
        (QWEN3_8B, {"template": None}, ["completion"]),
        (QWEN3_8B, {"modules": []}, ["embedding"]),
        (BERT, {}, ["embedding"]),
        (BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "x"}}, {}, ["rerank"]),
        (BERT | {"architectures": ["BertForSequenceClassification"]}, {}, None),
    ],
)
def test_capabilities_follow_the_model(tmp_path, capsys, config, files, capabilities):
    assert new(capsys, write_model(tmp_path / "m", config, **files)).get("capabilities") == capabilities


@pytest.mark.parametrize(
    ("changes", "words", "code"),
    [
        ({"architectures": ["UnheardOfForCausalLM"]}, [], "unknown-architecture"),
        ({"architectures": "Qwen3ForCausalLM"}, [], "unknown-architecture"),
        ({"architectures": ["WhisperForConditionalGeneration"]}, [], "model-format"),
        ({"architectures": ["DFlashDraftModel"]}, [], "model-needs-recipe"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "quantization-unknown"),
        ({"quantization_config": {"quant_method": "fp8"}}, ["--cpu"], "needs-gpu"),
    ],
)
def test_what_vllm_lacks_is_refused(tmp_path, capsys, changes, words, code):
    folder = write_model(tmp_path / "m", QWEN3_8B | changes)
    assert errors(reported(capsys, "run", folder, "--dry-run", *words)[1]) == [code]
    assert main(["new", str(folder), *words, "-o", "mine.yaml"]) == 1
    assert f"[{code}]" in capsys.readouterr().err and not (tmp_path / "mine.yaml").exists()


@pytest.mark.parametrize("name", ["model-Q4_K_M.gguf", "adapter_config.json", "README.md"])
def test_a_folder_without_loadable_weights_is_refused(tmp_path, capsys, name):
    (write_model(tmp_path / "m", QWEN3_8B, gb=0) / name).write_text("{}")
    assert errors(reported(capsys, "run", tmp_path / "m", "--dry-run")[1]) == ["model-format"]


def test_remote_code_is_never_trusted_unasked(tmp_path, capsys):
    own = {"model_type": "home_made", "auto_map": {"AutoConfig": "own.Config"}}
    folder = write_model(tmp_path / "m", QWEN3_8B | own)
    assert errors(reported(capsys, "run", folder, "--dry-run")[1]) == ["needs-remote-code"]
    assert reported(capsys, "run", folder, "--dry-run", "--trust-remote-code")[0] == 0
    assert "trust-remote-code" not in new(capsys, folder)["args"]


_STRIPS = "{{ content.split('</think>')[-1] }}<think>"
_XML = "tools<tool_call><function=f></tool_call>{% if add_generation_prompt %}"


@pytest.mark.parametrize(
    ("kind", "template", "chosen"),
    [
        ("qwen3", _STRIPS + HERMES, ("hermes", None, True)),
        ("qwen3", HERMES + "{% if enable_thinking is false %}<think></think>", ("hermes", "qwen3", True)),
        ("qwen3", HERMES + "<think>", ("hermes", "deepseek_r1", True)),
        ("qwen3_5", _XML + "{% if enable_thinking is true %}<think>", ("qwen3_coder", "qwen3", False)),
        ("llama", "<|start_header_id|>ipython tools", ("llama3_json", None, True)),
        ("mistral", "[INST]", (None, None, True)),
        ("mistral", "tools[TOOL_CALLS]", ("mistral", None, True)),
        ("qwen2", "tool\u2581calls\u2581begin add_generation_prompt<think>", (None, "deepseek_r1", True)),
        ("olmo3", "add_generation_prompt<think>", (None, "olmo3", True)),
        ("gpt_oss", "x", ("openai", "openai_gptoss", True)),
        ("gemma4", "{{ enable_thinking | default(false) }}", ("gemma4", "gemma4", False)),
        ("deepseek_v4", None, ("deepseek_v4", "deepseek_v4", False)),
    ],
)
def test_parsers_follow_the_type_and_the_template(tmp_path, kind, template, chosen):
    parsers = choose_parsers(of_folder(write_model(tmp_path / "m", {"model_type": kind}, 0, template)))
    assert (parsers.tools.parser, parsers.reasoning.parser, parsers.thinks_unasked) == chosen


def test_a_model_that_opens_its_own_thought_is_known_by_its_name(tmp_path):
    folder = write_model(tmp_path / "DeepSeek-R1-0528", QWEN3_8B, 0, _STRIPS + HERMES)
    assert choose_parsers(of_folder(folder)).reasoning.parser == "deepseek_r1"


def test_the_tables_name_only_what_the_locked_vllm_has():
    flags = locked_table().spellings
    tools = {parser for parser, _ in (*BY_MARKS, *BY_TYPE.values())}
    assert tools <= set(flags["--tool-call-parser"].names)
    reasoning = {*OWN_THOUGHTS.values(), *(parser for _, parser in BY_TYPE.values())}
    assert reasoning <= set(flags["--reasoning-parser"].names)
    assert model_table().vllm == locked_table().vllm, "run scripts/generate.py"
