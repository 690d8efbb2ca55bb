"""A foreign recipe's command: its braces, its shell syntax and its defects."""

import json
import random
import shlex
import subprocess

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.recipes.foreign.braces import fill_as_eugr, fill_as_sparkrun
from sparkserve.recipes.foreign.shell import statements
from tests.support.foreign import eugr, flags
from tests.support.planning import codes, only, plan

SERVE = "vllm serve org/model"


@pytest.mark.parametrize(
    ("template", "as_eugr", "as_sparkrun"),
    [
        ('{{"a":{n}}}', '{"a":1}', '{"a":1}'),
        ('{"a":{n}}', None, '{"a":1}'),
        ('{"a":{"b":{n}}}', None, '{"a":{"b":1}}'),
        ("${{HOME}}", "${HOME}", "${HOME}"),
        ("${HOME} {nope}", None, "${HOME} {nope}"),
        ("{m}", None, "x1"),
        ("{n:03d}", "001", "{n:03d}"),
        ("{n:99999999999d}", None, "{n:99999999999d}"),
        ("{n.__class__}", None, "{n.__class__}"),
        ("{json}", '{"a":[true]}', '{"a":[true]}'),
    ],
)
def test_both_brace_dialects(template, as_eugr, as_sparkrun):
    values = {"n": 1, "m": "x{n}", "json": {"a": [True]}}
    assert fill_as_eugr(template, values, "") == as_eugr
    assert fill_as_sparkrun(template, values, "")[0] == as_sparkrun


def test_a_version_1_file_may_rely_on_sparkruns_braces(tmp_path):
    command = """vllm serve {model} --hf-overrides '{"a": {"b": {port}}}'"""
    result = plan(tmp_path, eugr(command))
    assert (result.findings, json.loads(flags(result)["--hf-overrides"])) == ((), {"a": {"b": 8000}})


def test_a_placeholder_without_a_value_is_named(tmp_path):
    text = only(plan(tmp_path, eugr(f"{SERVE} \\\n --tokenizer {{hosts}}")), "unknown-placeholder")
    assert "line 7" in text
    assert "Did you mean {host}?" in text


def test_defaults_that_grow_without_end_are_refused(tmp_path):
    recipe = eugr(f"{SERVE} {{a}}", defaults="{a: '{a}{a}{a}{a}{a}{a}{a}{a}'}", version=2)
    only(plan(tmp_path, recipe), "command-too-long")


def test_words_are_split_as_bash_splits_them():
    """Only text that we accept reaches bash, and its one command is printf."""
    pieces = ["a", "-b", " ", " ", ".\\\n", "'c d'", '"e f"', "''", '"\\""', "\\ ", "\\'", "'\\'", '"\\n"']
    pieces += ["$V", '"$V"', "'$V'", "${V}", "${U:-x}", '"\\$V"', "a#", "'#'", '"a\'b"', "'\"'", "=", "é"]
    pieces += ['"a\\\nb"']
    rng, cases = random.Random(8), []
    for _ in range(400):
        text = "printf '%s\\0' - " + "".join(rng.choices(pieces, k=rng.randint(1, 7))) + " ."
        values = {"V": "v  w"}
        (statement,) = statements(text, lambda name, default, _, v=values: v.get(name, default or ""), str)
        if "=" not in text or "V" not in text:  # we keep NAME=$V whole, as in an assignment
            cases.append((text, [word.text for word in statement.words[2:]]))
    script = "V='v  w'\n" + "".join(f"{text}; printf '\\1'\n" for text, _ in cases)
    output = subprocess.run(["bash", "-f"], input=script, capture_output=True, text=True, check=True).stdout
    for (text, ours), theirs in zip(cases, output.split("\1"), strict=False):
        assert ours == theirs.split("\0")[:-1], text


@pytest.mark.parametrize(
    "command",
    [
        f"{SERVE} --seed 1",
        f"#!/bin/bash\nset -e\n# start\nexec /usr/local/bin/{SERVE} --seed=1 2>&1",
        "python3 -m vllm.entrypoints.openai.api_server --model org/model --seed 1",
        "vllm serve --seed 1 org/model",
        "vllm serve --seed 1",
        f"{SERVE} \\\n\n  \\\n  --seed 1 \\",
        f"{SERVE} `# a remark` \\\n  --seed 1",
        'N=1; M="org/model"\nvllm serve "$M" --seed $N',
        f"echo starting && {SERVE} --seed ${{SEED:-1}}",
    ],
)
def test_spellings_of_one_call(tmp_path, command):
    result = plan(tmp_path, eugr(command))
    assert (result.findings, result.launch.nodes[0].argv[2], flags(result)["--seed"]) == (
        (),
        "org/model",
        "1",
    )


def test_variables_that_the_command_sets_reach_the_engine(tmp_path):
    command = f'export A=1; export B="x $A"\nunset GONE\nLOCAL=no\nenv C=$FROM_ENV {SERVE}'
    env = plan(tmp_path, eugr(command, "env: {FROM_ENV: 3, GONE: 4}")).accepted().nodes[0].env
    assert [env.get(name) for name in ("A", "B", "C", "GONE", "LOCAL")] == ["1", "x 1", "3", None, None]


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (f"pip install x && {SERVE}", "`pip`"),
        (f"{SERVE} --seed $(nproc)", "command substitution"),
        (f'{SERVE} --seed "`id`"', "command substitution"),
        (f"{SERVE} | tee log", "pipe"),
        (f"{SERVE} > log", "redirection"),
        (f"{SERVE} &", "background job"),
        (f"{SERVE} --seed $((1+1))", "arithmetic"),
        (f"{SERVE} --tokenizer $HOME/x", "$HOME"),
        (f"{SERVE}\n{SERVE}", "a second `vllm serve`"),
        (f"{SERVE} --tokenizer $HF_TOKEN", "$HF_TOKEN"),
    ],
)
def test_what_needs_a_shell_is_refused_by_name(tmp_path, command, named):
    result = plan(tmp_path, eugr(command), inherited={"CUTE_DSL_ARCH": "sm_121a", "HOME": "/home/me"})
    assert named in only(result, "needs-shell")


@pytest.mark.parametrize("command", ["trtllm-serve a/b", "python3 -m llama_cpp.server", "llama-server -m x"])
def test_another_engine_is_refused_by_name(tmp_path, command):
    only(plan(tmp_path, eugr(command)), "other-engine")


def test_quoted_shell_syntax_is_text(tmp_path):
    text = "$(touch x); {% if a %}{{ b }}{% endif %} | `c`"
    escaped = shlex.quote(text).replace("{", "{{").replace("}", "}}")
    result = plan(tmp_path, eugr(f"{SERVE} --chat-template {escaped}"))
    assert (result.findings, flags(result)["--chat-template"]) == ((), text)


@pytest.mark.parametrize(
    ("lines", "code", "level", "named"),
    [
        (
            "--seed 1\n--enforce-eager -tp 1",
            "missing-backslash",
            "error",
            "line 7), which cuts off --enforce-eager, -tp",
        ),
        ("# --seed 1 \\\n--enforce-eager", "missing-backslash", "error", "a comment ends the command"),
        ("--seed 1 \\ # why\n--enforce-eager", "missing-backslash", "error", "a comment ends the command"),
        ("--seed 1 \\  \n--enforce-eager", "loose-backslash", "warning", "line 7"),
        ("--enforce-eager\n\n# --seed 1 \\", "trailing-comment", "warning", "line 9"),
        ("--enforce-eager --seed 1 \\\n--seed 1", "duplicate-flag", "warning", "line 8"),
        (
            "--enforce-eager -q fp8 --quantization awq",
            "duplicate-flag",
            "warning",
            "--quantization awq is used",
        ),
    ],
)
def test_defects_are_named_and_the_flags_still_planned(tmp_path, lines, code, level, named):
    result = plan(tmp_path, eugr(f"{SERVE} \\\n{lines}"))
    assert named in only(result, code, level)
    assert "--enforce-eager" in flags(result)


def test_no_text_ends_in_a_traceback(tmp_path):
    pieces = [
        *"{}'\"\\$#\n;&|`=-. ",
        "{{",
        "}}",
        "{port}",
        " --seed ",
        " -tp ",
        " --model",
        " -cc.a ",
        "export ",
        SERVE,
    ]
    rng = random.Random(8)
    for _ in range(120):
        command = SERVE + " " + "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        result = plan(tmp_path, eugr(command, version=rng.choice([1, 2])))
        assert result.launch or "error" in [finding.level for finding in result.findings], command
    with pytest.raises(Refusal, match="never closed"):
        list(statements("a 'b", str, str))
    assert codes(plan(tmp_path, eugr("echo nothing"))) == ["no-command"]
