"""What was typed is what runs; no secret is shown; no input hangs a reader or ends in a traceback."""

import json
import random

import pytest

from sparkserve.base.entries import REDACTED, Entry, redact, secrets_of, shown
from sparkserve.base.findings import Refusal
from sparkserve.container.entry import validate
from sparkserve.image.fingerprint import lock_digest
from sparkserve.lock.lockfile import parse_lock
from sparkserve.plan.convert import convert, convert_text
from sparkserve.plan.launch import flag_value
from sparkserve.protocol.record import publishable
from sparkserve.recipes.catalogue import load_recipe
from sparkserve.recipes.foreign.command import read_call
from tests.support.planning import codes, command, only, plan

BARE = "format: 1\nmodel: {repo: a/b}\n"
TYPED = """format: 1
model: {repo: a/b, revision: 12e34}
settings: {VERSION: 1.10, HEAT: 0.70, EAGER: yes, EFFORT: {default: off, choices: [off, low]}}
args:
  hf-overrides: {rope_theta: 1e6, rms_norm_eps: 1e-5}
  default-chat-template-kwargs: {lang: no, enable_thinking: no, effort: "{{ EFFORT }}"}
  override-generation-config: {temperature: "{{ HEAT }}"}
  served-model-name: [3.10, on]
  seed: 010
  enforce-eager: "{{ EAGER }}"
  enable-prefix-caching: no
env: {MYID: 00123, AT: 12:30, B: 1.10, NO: no, V: "{{ VERSION }}", VLLM_MLA_DISABLE: yes}
"""


def test_yaml_changes_no_value(tmp_path):
    result = plan(tmp_path, TYPED)
    node = result.accepted().nodes[0]
    for words in (
        '--hf-overrides {"rope_theta":1000000.0,"rms_norm_eps":1e-05}',
        '{"lang":"no","enable_thinking":false,"effort":"off"}',
        '{"temperature":0.7}',
        "--revision 12e34",
        "--served-model-name 3.10 on ",
        "--enforce-eager --no-enable-prefix-caching",
    ):
        assert words in command(result)
    assert int(flag_value(node.argv, "--seed")) == 10
    typed = {"MYID": "00123", "AT": "12:30", "B": "1.10", "NO": "no", "V": "1.10", "VLLM_MLA_DISABLE": "1"}
    assert typed.items() <= node.env.items()


def test_nor_a_name_inside_json_or_a_word_in_a_variable(tmp_path):
    args = "args: {hf-overrides: {revision: 1234e56, version: 3.10, factor: 3.10, scale: .5e3}}\n"
    node = plan(tmp_path, BARE + args + "env: {NCCL_DEBUG: OFF}").accepted().nodes[0]
    assert '{"revision":"1234e56","version":"3.10","factor":3.1,"scale":500.0}' in node.argv
    assert node.env["NCCL_DEBUG"] == "OFF"
    foreign = "model: a/b\ndefaults: {role: no}\ncommand: vllm serve a/b --response-role {role}"
    assert "--response-role no " in command(plan(tmp_path, foreign))


def test_nor_in_a_foreign_file_its_conversion_or_a_config_file(tmp_path):
    foreign = (
        "model: a/b\ndefaults: {alias: 3.10}\nenv: {B: 1.10, C: 1e5}\n"
        """command: vllm serve a/b --served-model-name {alias} --hf-overrides '{"a":"1e5"}'\n"""
    )
    original = plan(tmp_path, foreign)
    converted, _ = convert(load_recipe(tmp_path / "mine.yaml"))
    assert "# PYTORCH_CUDA_ALLOC_CONF is added" in converted
    for result in (original, plan(tmp_path, converted)):
        node = result.accepted().nodes[0]
        assert (flag_value(node.argv, "--served-model-name"), node.env["B"], node.env["C"]) == (
            "3.10",
            "1.10",
            "1e5",
        )
        assert '{"a":"1e5"}' in node.argv
    (tmp_path / "flags.yaml").write_text("served-model-name: 3.10\n")
    assert "--served-model-name 3.10" in command(
        plan(tmp_path, BARE, env="EXTRA_VLLM_ARGS=--config flags.yaml")
    )


def test_a_word_that_may_be_meant_as_a_switch_is_warned_of(tmp_path):
    recipe = BARE + "args: {hf-overrides: {thinking_mode: off, norm_topk_prob: no}}\n"
    result = plan(tmp_path, recipe + "env: {OMP_PROC_BIND: false, A: =}")
    assert "gives norm_topk_prob the text 'no'" in only(result, "text-for-switch", "warning")
    assert '"thinking_mode":"off"' in command(result)
    assert {"OMP_PROC_BIND": "false", "A": "="}.items() <= result.launch.nodes[0].env.items()


def test_so_is_a_word_in_full_width_letters(tmp_path):
    only(plan(tmp_path, BARE + "env: {NCCL_DEBUG: \uff29NFO}"), "pasted-punctuation", "warning")


def test_the_cpu_engines_threads_do_not_spin(tmp_path):
    assert (
        plan(tmp_path, BARE, e={"RECIPE_DEVICE": "cpu"}).launch.nodes[0].env["OMP_WAIT_POLICY"] == "PASSIVE"
    )


@pytest.mark.parametrize(
    "text",
    [
        'SERVED_MODEL_NAME="my-model\nAPI_KEY=hunter2pw\nMAX_NUM_SEQS=4"',
        "SERVED_MODEL_NAME='my-model\nexport API_KEY=hunter2pw'",
        "API_KEY=# set me",
        "API_KEY= # set me",
        'API_KEY=hunter2pw"',
        "API_KEY=hunter2pw# mine",
        "API_KEY=a-long-random-text",
        "HF_TOKEN=hf_your_token",
        "PORT=8621API_KEY=hunter2pw",
        "SERVED_MODEL_NAME=m HF_TOKEN=hunter2pw",
        "# CLUSTER_NODES=spark1,spark2API_KEY=hunter2pw",
        "PORT=8621 # mineAPI_KEY=hunter2pw",
        "Zhunter2pwQ=",
        "Zhunter2pwQ==",
        "SERVED_MODEL_NAME=my\u200bmodel",
        "SERVED_MODEL_NAME=\u3000mine",
        "'A'=1",
        'A="x\napi_key: hunter2pw\n"',
        "API_KEY=hunter2pw // mine",
        "API_KEY=\"'hunter2pw'\"",
        "API_KEY=$(openssl rand -hex 16)",
        "API_KEY=your_api_key_here",
        "HF_TOKEN=<your token>",
        "SERVED_MODEL_NAME=minePORT=8001",
        "NCCL_DEBUG=INFO NCCL_IB_DISABLE=1",
        "NCCL_DEBUG=INFO;",
        "NCCL_SOCKET_IFNAME=eth0 ; the cable",
        "SERVED_MODEL_NAME=mine# the name",
        "VLLM_HOST_IP=$(hostname -I)",
        "VLLM_HOST_IP=<head-ip>",
        "NCCL_DEBUG=INFOBIND_ADDRESS=0.0.0.0",
    ],
)
def test_a_slip_in_the_file_is_refused_by_its_line_and_shows_no_key(tmp_path, text):
    result = plan(tmp_path, env=text)
    assert not result.ok
    assert ".env, line 1" in result.findings[0].message
    assert "hunter2pw" not in json.dumps(result.as_json())


def test_a_key_that_is_a_plain_word_spoils_no_diagnosis():
    secrets = secrets_of({"API_KEY": "memory", "HF_TOKEN": "m3m0ry"})
    assert redact("CUDA out of memory, m3m0ry", secrets) == f"CUDA out of memory, {REDACTED}"


def test_a_short_key_on_an_open_address_is_warned_of(tmp_path):
    only(plan(tmp_path, env="API_KEY=1\nBIND_ADDRESS=0.0.0.0"), "short-key", "warning")


@pytest.mark.parametrize(
    ("name", "told_as", "value", "other"),
    [("RECIPE", "RECIPE", "demo", "qwen3-4b"), ("HF_HOME", "HOST_HF_HOME", "~/hf", "/data/hf")],
)
def test_under_compose_the_shell_and_the_file_must_agree(tmp_path, monkeypatch, name, told_as, value, other):
    (tmp_path / ".env").write_text(f"{name}={value}\n")
    monkeypatch.setattr("sparkserve.protocol.user.in_our_container", lambda: True)
    monkeypatch.setattr("sparkserve.protocol.user.PROJECT", tmp_path)
    for shell, refused in ((other, True), (value, False)):
        monkeypatch.setenv(told_as, shell)
        assert ("env-conflict" in codes(validate(None))) is refused


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HTTPS_PROXY", "http://me@corp.test:hunter2pw@127.0.0.1:8639"),
        ("https_proxy", "me:hunter2pw@127.0.0.1:8639"),
        ("HF_ENDPOINT", "http://hunter2pw@host"),
        ("NOTE", "http://u:p@/hunter2pw@host"),
        ("NOTE", "use hf_hunter2pw"),
        ("NOTE", f"https://{'x' * 2000}hunter2pw@host"),
        ("HTTPS_PROXY", "http://me:hunter2pw two@host"),
        ("HF_ENDPOINT", "https://host/?token=hunter2pw"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer hunter2pw"),
        ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=a;AccountKey=hunter2pw"),
        ("EXTRA_VLLM_ARGS", "--otlp-traces-endpoint https://host/?api_key=hunter2pw"),
        ("MAX_NUM_SEQS", "4 HF_TOKEN=hunter2pw"),
        ("EXTRA_VLLM_ARGS", """--additional-config '{"api_key": "hunter2pw"}'"""),
        ("EXTRA_VLLM_ARGS", "--apikeys hunter2pw"),
        *(
            (name, "hunter2pw")
            for name in ("HFTOKEN", "HF_TOKNE", "API_KEYS", "API_KEY_2", "API_KYE", "DB_PASS", "MYKEY", "PW")
        ),
    ],
    ids=lambda text: text[:30],
)
def test_no_plan_shows_a_secret(tmp_path, name, value):
    for result in (plan(tmp_path, e={name: value}), plan(tmp_path, env=f"{name}={value}")):
        assert "hunter2pw" not in json.dumps(result.as_json())


def test_what_is_no_secret_is_shown():
    for name, value in (
        ("DSPARK_TOKENS", "5"),
        ("VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD", "1024"),
        ("", "--hf_overrides"),
    ):
        assert shown(name, value) == value
    assert str(Entry("A", "http://u:p@ss@host", "-e")) == f"A=http://{REDACTED}@host (-e)"


def test_a_posted_result_shows_only_values_known_to_be_harmless():
    harmless = {"VLLM_USE_DEEP_GEMM": "0", "NCCL_DEBUG": "INFO", "SPARKSERVE_MODS": "exl3"}
    others = dict.fromkeys(("MY_NOTE", "VLLM_MINE", "VLLM_API_KEY", "VLLM_HOST_IP", "HF_ENDPOINT"), "private")
    assert publishable(harmless | others) == harmless | dict.fromkeys(others, REDACTED)


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ('env: {A: "{{ self }}"}', "bad-template"),
        ('env: {A: "{# {{ #}"}', "bad-template"),
        ("description: !!bool x", "bad-yaml"),
        ('description: !!int ""', "bad-yaml"),
        ("args: {seed: !!binary aGk=}", "bad-yaml"),
        ('env: {A: "C:\\0dir"}', "bad-value"),
        (f"args: {{seed: 0x{'f' * 5000}}}", "bad-value"),
        (f"args: {{tensor-parallel-size: {'9' * 400}}}", "bad-value"),
        (f"env: {{A: {'x' * 200_000}}}", "value-too-large"),
        (f'env: {{A: "{"{{P}}" * 1900}"}}\nsettings: {{P: {"x" * 500_000}}}', "bad-template"),
        ('args: {config: "a\\0.yaml"}', "unreadable-file"),
        ("drafter: {repo: a/c, size_gb: .inf}", "bad-recipe"),
        (f"env: {json.dumps({f'A{n}': '{{ 1 }}' for n in range(2000)})}", "bad-template"),
        (f"settings: {{P: {'x' * 100_000}}}\nargs: {{middleware: {['{{ P }}'] * 50}}}", "bad-template"),
        (f"args: {json.dumps({f'nope{n}': 1 for n in range(9000)})}", "too-many-arguments"),
    ],
    ids=lambda text: text[:24],
)
def test_a_hostile_recipe_gets_one_finding(tmp_path, more, code):
    only(plan(tmp_path, BARE + more), code)


@pytest.mark.parametrize(
    ("more", "code"),
    [
        ("command: |\n  A=aaaa\n" + "  A=$A$A$A$A\n" * 40 + "  vllm serve a/b $A", "value-too-large"),
        (f"include: {'a' * 5000}", "unreadable-file"),
    ],
    ids=["doubling", "long-name"],
)
def test_so_does_a_foreign_one(tmp_path, more, code):
    only(plan(tmp_path, "model: a/b\n" + more), code)


def test_an_empty_path_is_an_empty_value(tmp_path):
    only(plan(tmp_path, BARE, after=["--chat-template", ""], look_at_paths=True), "empty-value")


@pytest.mark.parametrize("levels", [29, 40, 700])
def test_deep_json_is_refused_or_converted_whole(tmp_path, levels):
    value = '{"a":' * levels + "1" + "}" * levels
    for flag in ("--hf-overrides", "--hf-overrides.a"):
        assert codes(plan(tmp_path, BARE, after=[flag, value])) == ([] if levels < 30 else ["bad-json"])
    converted, _ = convert_text(f"vllm serve a/b --hf-overrides '{value}'", "the command")
    assert value in plan(tmp_path, converted).launch.nodes[0].argv


@pytest.mark.parametrize("pin", ["""a==1 ; platform_machine == '"\\ud800"'""", "a====1"])
def test_a_pin_that_cannot_be_written_again_is_refused(tmp_path, pin):
    _, findings = read_lock(tmp_path, f"{pin} --hash=sha256:00\n")
    assert [finding.code for finding in findings] == ["lock-syntax"]


def test_one_flag_and_a_lock_get_a_limited_number_of_findings(tmp_path):
    keys = json.dumps({f"nope{n}": 1 for n in range(4000)})
    assert len(plan(tmp_path, BARE, after=["-sc", keys]).findings) == 10
    _, findings = read_lock(tmp_path, "x\n" * 100_000)
    assert findings[-1].message == "lock has too many problems to be read beyond line 501"


def test_a_line_and_the_findings_have_limits(tmp_path):
    assert "line 2" in only(plan(tmp_path, env=f"\nA=x{' ' * 100_000}y"), "line-too-long")
    result = plan(tmp_path, env="".join(f"VLLM_NOPE{n}=1\n" for n in range(150)) + "NCCL_DEBUG=\n")
    assert len(result.findings) == 101
    assert (result.findings[0].code, result.findings[-1].code) == ("empty-env", "too-many-findings")


def test_a_lock_has_one_digest_however_it_is_saved(tmp_path):
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / encoding).write_text("a==1 --hash=sha256:00\r\n", encoding=encoding)
    assert lock_digest(tmp_path / "utf-8") == lock_digest(tmp_path / "utf-16")


def read_lock(folder, text):
    (folder / "lock").write_text(text)
    lock, findings = parse_lock(folder / "lock")
    return [lock.pins_for(target) for target in lock.targets], findings


READERS = {
    "env": (
        lambda folder, text: plan(folder, "demo", env=text),
        "A=\"b\" # c\nEXTRA_VLLM_ARGS=-cc.mode 3 -sc '{}'\n",
    ),
    "recipe": (plan, TYPED),
    "shell": (lambda _, text: read_call(text, {}, str), "export A=\"$B\"; vllm serve m \\\n -a '{}' 2>&1\n"),
    "lock": (read_lock, 'a[b]==1 ; python_version >= "3" and "x" in extra \\\n --hash=sha256:00\n'),
}
PIECES = (
    *"\"'\\$#{}[]:=&*!|,-. \n\t0",
    "{{",
    "}}",
    "!!int ",
    "<<: ",
    "~=",
    "1e999",
    "\u2028",
    "null",
    "9" * 400,
    "9" * 5000,
    " 0x" + "f" * 5000,
    "''",
)


@pytest.mark.parametrize("kind", READERS)
def test_damaged_text_is_read_or_refused(tmp_path, kind):
    (read, sample), chance, outcomes = READERS[kind], random.Random(1), set()
    for _ in range(120):
        text = sample
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(PIECES) + text[at + chance.randint(0, 4) :]
        try:
            outcomes.add(repr(read(tmp_path, text + "\n")))
        except Refusal as refusal:
            assert all(finding.fix for finding in refusal.findings)
    assert len(outcomes) > 10
