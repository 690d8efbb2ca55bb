"""Help, a mistyped command, completion, and a recipe's name in every command."""

import shlex
import subprocess
import sys

import pytest

from sparkserve.cli.main import COMMANDS, command_parser, main
from tests.support.serving import clean_environment


def ends(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        main(words)
    shown = capsys.readouterr()
    return ended.value.code, shown.out + shown.err


@pytest.mark.parametrize("words", [(), ("run",), ("lock", "update")])
def test_help_is_a_word_too(capsys, words):
    assert ends(capsys, "help", *words) == ends(capsys, *words, "--help")


@pytest.mark.parametrize("words", [(), ("run",), ("source",)])
def test_every_example_is_a_valid_command(capsys, words):
    examples = ends(capsys, *words, "--help")[1].partition("examples:\n")[2].partition("\n\n")[0]
    assert examples.count("\n") >= 3
    for line in examples.splitlines():
        _, name, *rest = shlex.split(line.partition(" -- ")[0], comments=True)
        assert rest[0] in COMMANDS if name == "help" else command_parser(name).parse_args(rest)


@pytest.mark.parametrize(
    ("word", "meant"), [("stauts", "status?"), ("serve", "run?"), ("demo", "`sparkserve run demo`?")]
)
def test_a_word_that_is_no_command_gets_a_guess(capsys, word, meant):
    status, said = ends(capsys, word)
    assert status == 2 and f"Did you mean {meant}" in said


@pytest.mark.parametrize("name", ["smoke", "bench", "report", "eval", "status", "logs", "stop", "restart"])
def test_a_recipe_is_named_alike_everywhere(name):
    assert command_parser(name).parse_args(["demo"]).recipe == "demo"


def test_the_option_for_a_recipe_still_works():
    assert command_parser("smoke").parse_args(["--recipe", "demo"]).recipe == "demo"


def test_bash_completes_commands_recipes_and_settings(home, tmp_path, capsys):
    (home / "recipes").mkdir()
    (home / "recipes/mine.yaml").write_text("format: 1\nmodel: {repo: a/b}\nsettings: {MY_OWN: 1}\n")
    for name, words in (("sparkserve", ""), ("run-recipe.sh", "run")):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {sys.executable} -P -m sparkserve {words} "$@"\n')
        (tmp_path / name).chmod(0o755)
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out + (
        "\nfor COMP_LINE; do COMP_POINT=${#COMP_LINE} program=${COMP_LINE%% *}"
        '\nset -- $(complete -p "${program#./}"); "${@: -2:1}" "$program"; echo "${COMPREPLY[*]}"; done'
    )
    lines = [
        "./sparkserve statu",
        "./sparkserve smoke mine",
        "./run-recipe.sh qwen3-4",
        "./sparkserve set mine MY",
    ]
    done = subprocess.run(
        ["bash", "-c", script, "bash", *lines], env=clean_environment(), capture_output=True, text=True
    )
    assert done.stdout.split() == ["status", "mine", "qwen3-4b", "MY_OWN="], done.stderr
