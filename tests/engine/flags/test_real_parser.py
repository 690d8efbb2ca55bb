"""The flag table and our reading of it, against vLLM's own parser."""

import contextlib
import io
import json
import random
import re
import subprocess
import sys
from unittest.mock import patch

import pytest

from sparkserve.flags import extract
from sparkserve.flags.layer import from_words
from sparkserve.flags.table import TABLE_FILE, locked_table
from sparkserve.flags.words import matches
from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.planning import plan

GOOD = {
    "int": ["1", "16", "-3", " 7", "1_000"],
    "float": ["0.5", "1", "1e-3", ".25"],
    "size": ["100", "8k", "8K", "1.5m"],
    "size-or-auto": ["auto", "AUTO", "-1", "32K", "2048"],
    "text": ["word", "a b", "a=b", "a.b", "a_b", "; $(x)"],
    "keyword": ["auto", "Auto"],
    "json": ['{"a": 1}', "[1]"],
    "json-or-text": ['{"a": [1]}', "word"],
    "lora": ["a=b", '{"name": "a", "path": "b"}'],
    "config": ["{}"],
}
RISKY = ["x", "1.5", "1.5K", "None", "{", "{a}", "{'a': 1}", '{"nope": 1}', "-x", "85%"]
# Their classes check more than their keys, such as a field that is required.
DEEPLY_CHECKED = {"--mm-tensor-refs-config"}
ON_OUR_IMAGE = [name for name, path in catalogue().items() if not load_recipe(path).recipe.image]


@pytest.fixture(scope="module")
def real_parse():
    """Words to the destinations that they set, or None where vLLM rejects them."""
    from vllm.platforms import current_platform

    # Another test may have imported vLLM already, so VLLM_TARGET_DEVICE would come too late.
    with patch.object(type(current_platform), "device_type", "cpu"):
        parser, serve = extract.serve_parser()
    unset = object()
    for action in serve._actions:
        if action.option_strings and type(action).__name__ != "_AppendAction":
            action.default = unset
    serve._defaults.clear()
    names = {action.dest: action.option_strings for action in serve._actions if action.option_strings}

    def parse(words):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                parsed = vars(parser.parse_args(["serve", "org/model", *words]))
        except (SystemExit, IndexError, KeyError):  # a dotted key with no value is an IndexError
            return None
        return {
            next(name for name in names[dest] if name.startswith("--")): value
            for dest, value in parsed.items()
            if dest in names and value is not unset and (dest != "middleware" or value)
        }

    serve.format_usage = parser.format_usage = lambda: ""
    return parse


def spell(flag, rng):
    name = rng.choice([flag.name, flag.name, *flag.aliases, *flag.negations])
    if name.startswith("--"):
        if rng.random() < 0.35:
            name = name[: rng.randint(4, len(name))]
        if rng.random() < 0.3:
            name = "--" + "".join(rng.choice("-_") if letter == "-" else letter for letter in name[2:])
        if rng.random() < 0.05:
            name += rng.choice("xz")
    pool = RISKY if rng.random() < 0.2 else flag.choices or GOOD[flag.type]
    count = {0: 0, 1: 1, "?": rng.randint(0, 1), "+": rng.randint(1, 3)}[flag.arity]
    if rng.random() < 0.08:
        count = max(count + rng.choice([-1, 1]), 0)
    values = [rng.choice(pool) for _ in range(count)]
    if flag.type in ("json", "json-or-text") and rng.random() < 0.5:
        name += rng.choice([".a", ".a.b_c", ".a+"])
        values = [rng.choice(["1", "2k", "x,y", "true", '{"b": 2}', "-1"])]
    if flag.name == "--optimization-level" and len(values) == 1:
        return rng.choice([["-O" + values[0]], ["-O=" + values[0]], ["-O", *values]])
    if len(name) == 2 and len(values) == 1 and "." not in values[0] and rng.random() < 0.4:
        return [name + values[0]]
    return [f"{name}={values[0]}", *values[1:]] if values and rng.random() < 0.4 else [name, *values]


def comparable(parsed):
    return {name: re.sub(r"engine_id='[^']*'", "", repr(value)) for name, value in parsed.items()}


def test_random_spellings_agree_with_vllm(real_parse, tmp_path):
    table, rng = locked_table(), random.Random(20261225)
    special = {"--help", "--config", "--model", *DEEPLY_CHECKED}
    flags = [flag for word, flag in table.spellings.items() if word == flag.name and word not in special]
    flags += [flag for flag in flags if flag.aliases or flag.name == "--optimization-level"] * 3
    accepted = 0
    for _ in range(4000):
        words = spell(rng.choice(flags), rng)
        layer, findings = from_words(words, "test", table, tmp_path)
        meant = matches(re.split("[=.]", words[0])[0], table)
        if len(meant) == 1 and meant[0] in special:  # another flag's name, cut short
            continue
        theirs = real_parse(words)
        assert (theirs is None) == bool(findings), (words, findings)
        if theirs is not None:
            accepted += 1
            assert theirs.keys() == layer.keys(), words
            ours = [word for argument in layer.values() for word in argument.words()]
            assert comparable(real_parse(ours)) == comparable(theirs), (words, ours)
    assert 2000 < accepted < 3500


def test_a_config_file_means_what_it_means_to_vllm(real_parse, tmp_path):
    config = {"max_num_seqs": 3, "seed": 1, "enforce-eager": True, "served-model-name": ["a", "b"]}
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"hf-overrides": {"a": 1}}))
    words = ["--seed", "2", "--config", str(tmp_path / "c.yaml")]
    layer, findings = from_words(words, "test", locked_table(), tmp_path)
    assert findings == []
    assert real_parse([word for argument in layer.values() for word in argument.words()]) == real_parse(words)


@pytest.mark.parametrize("name", ON_OUR_IMAGE)
def test_vllm_accepts_every_recipe_on_our_image(real_parse, tmp_path, name):
    launch = plan(tmp_path, name, env="API_KEY=a-long-key", assume_nodes=True).accepted()
    for node in launch.nodes:
        parsed = real_parse(node.argv[3:])
        assert parsed is not None, node.argv
        assert len(parsed) == sum(word.startswith("--") for word in node.argv)


def test_the_committed_table_is_current():
    fresh = subprocess.run(
        [sys.executable, "-P", extract.__file__], capture_output=True, text=True, check=True
    )
    assert fresh.stdout == TABLE_FILE.read_text(), "run scripts/generate.py"
