"""`convert` of what people paste."""

import io
import random

import pytest
import yaml

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.plan.convert import convert_text
from tests.support.foreign import eugr, flags
from tests.support.planning import plan

JSON = """'{"method": "ngram", "num_speculative_tokens": 3}'"""
FLAGS = f"--max-model-len 4096 --speculative-config {JSON}"
SERVE = f"vllm serve org/model {FLAGS}"
EXPECTED = {
    "format": 1,
    "model": {"repo": "org/model"},
    "settings": {"MAX_MODEL_LEN": 4096},
    "args": {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}},
    "env": {"VLLM_LOGGING_LEVEL": "DEBUG"},
}
SET = "VLLM_LOGGING_LEVEL=DEBUG"


def converted(text):
    written, findings = convert_text(text, "post")
    return yaml.safe_load(written), findings


@pytest.mark.parametrize(
    "text",
    [
        f"#!/bin/bash\nexport {SET}\n\n{SERVE}\n",
        f"{SET} {SERVE}",
        f"{SET} \\\n  {SERVE}",
        f"export {SET} && {SERVE}",
        f"export {SET}\nM=org/model\npython3 -m vllm.entrypoints.openai.api_server --model $M \\\n  {FLAGS}",
        f"$ export {SET}\n$ vllm serve org/model \\\n> {FLAGS}",
        f"(venv) me@spark:~/a$ export {SET}\nroot@1f2e:/w# {SERVE}",
        f"vllm serve is great.\n\n```bash\nexport {SET}\n```\nThen:\n```\n{SERVE}\n```\nIt's fast!",
        f"> ```\n> export {SET}\n> {SERVE}\n> ```",
        f"I set `{SET} {SERVE}` and it's fine.",
        f"export {SET}\nnohup {SERVE} > vllm.log 2>&1 &",
        f"export {SET}\nuv run {SERVE} 2>&1 | tee log",
        f"export {SET}\nvllm serve org/model\n  --max-model-len 4096  # short\n  --speculative-config {JSON}",
        f"export {SET}\nvllm\u00a0serve org/model \\ \n\n\u00a0 {FLAGS}",
        f"export {SET}\n" + SERVE.replace(", ", ",\n    "),
    ],
)
def test_each_form_gives_the_same_recipe(text):
    assert converted(text) == (EXPECTED, [])


@pytest.mark.parametrize(
    "rest",
    [
        f"-e {SET} IMAGE --model org/model {FLAGS}",
        f"--env=VLLM_LOGGING_LEVEL -e HF_TOKEN=<your token> IMAGE \\\n org/model \\\n {FLAGS}",
        f"-de{SET} --entrypoint vllm IMAGE serve org/model {FLAGS}",
        f'-e "VLLM_LOGGING_LEVEL=$VLLM_LOGGING_LEVEL" -e {SET} --entrypoint "" IMAGE {SERVE}',
        f'--entrypoint /bin/bash IMAGE -c "export {SET}; ' + SERVE.replace('"', '\\"') + '"',
    ],
)
def test_docker_run(rest):
    usual = "--rm -it --gpus all --ipc=host -p 8000:8000 \\\n -v $(pwd)/hf:/root/.cache/huggingface \\\n"
    text = f"export {SET} NOT_PASSED=1\nsudo docker run {usual} {rest.replace('IMAGE', 'example/vllm:v1')}"
    assert converted(text) == (EXPECTED | {"image": "example/vllm:v1"}, [])


def test_a_container_s_paths_and_port_become_the_host_s():
    text = "docker run -v /data/m:/model:ro -v ./t:/t -p 9000:8001 vllm --model /model --port 8001 --seed 1"
    recipe, [finding] = converted(text)
    assert (recipe["model"], recipe["args"]) == ({"repo": "/data/m"}, {"seed": 1, "port": 9000})
    assert "./t:/t" in finding.message


def test_what_is_left_out_is_named_and_no_secret_is_written():
    text = "pip install x\nexport PATH=/a:$PATH\n"
    text += f"export HF_TOKEN=hf_7f3a7f3a\n{SERVE} --api-key 7f3a7f3a\ncurl x"
    written, findings = convert_text(text, "post")
    assert [finding.code for finding in findings] == ["lines-left-out", "secret-left-out"]
    assert (
        "1 ('pip'), 2 ('export'), 5 ('curl')" in findings[0].message and "7f3a" not in f"{written}{findings}"
    )


def test_a_recipe_in_a_post():
    assert converted(f"Try this:\n\n```yaml\n{eugr()}```\nEnjoy!")[0]["settings"]["MAX_MODEL_LEN"] == 4096


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "[no-command]"),
        ("It does not start.", "[no-command]"),
        ("docker run --rm", "[no-command]"),
        (f"{SERVE}\n\n{SERVE}", "lines 1, 3 [several-commands]"),
        ("Hello\n```\nvllm serve org/model \\\n --seed $SEED\n```", "(post, line 4) [needs-shell]"),
        ("\ndocker run \\\n image \\\n org/model \\\n --seed $SEED", "(post, line 5) [needs-shell]"),
        ("vllm serve org/model --chat-template 'a", "[bad-quoting]"),
        ("vllm serve " + "a " * 60_000, "[command-too-long]"),
        ("format: 1\nmodel: {repo: a/b}", "[not-foreign]"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_refused(text, said):
    with pytest.raises(Refusal) as refusal:
        convert_text(text, "post")
    assert said in str(refusal.value)


def test_no_text_ends_in_a_traceback():
    pieces = [
        *"{}'\"\\$#\n;&|`=-> ",
        "\\\n",
        "```\n",
        " -e ",
        " -v ",
        "a:b",
        " --port ",
        "export A=",
        " bash -c ",
    ]
    chance, written = random.Random(0), 0
    for _ in range(400):
        before, after = ("".join(chance.choices(pieces, k=chance.randrange(6))) for _ in range(2))
        start = chance.choice(["vllm serve a/b ", "docker run ", "docker run image a/b "])
        try:
            written += bool(convert_text(f"{before}\n{start}{after}", "post"))
        except Refusal as refusal:
            assert refusal.findings
    assert written > 20


@pytest.mark.parametrize("way", ["-", "post.txt", SERVE])
def test_the_command_writes_a_recipe_that_plans(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "post.txt").write_bytes(saved := f"\ufeffvllm serve org/model \\\r\n {FLAGS}\r\n".encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert main(["convert", way, "-o", "recipes/new.yaml"]) == 0
    result = plan(tmp_path, "new")
    assert result.ok and flags(result)["--max-model-len"] == "4096"


def test_eugrs_launcher_gives_its_image_variables_and_mods():
    options = f"--solo -t other --apply-mod mods/fix \\\n  -e {SET} -n a,b"
    recipe, [finding] = converted(f"export UNSEEN=1\n./launch-cluster.sh {options} \\\n  exec {SERVE}")
    assert recipe == EXPECTED | {"image": "other", "script_mods": ["mods/fix"]}
    assert "left out: -n (post, line 2)" in finding.message
    with pytest.raises(Refusal, match="line 3"):
        converted(f"./launch-cluster.sh {options} \\\n  exec {SERVE} --seed $(date)")
