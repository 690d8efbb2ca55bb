"""Values that are kept for one recipe."""

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.container.entry import validate
from sparkserve.protocol import user
from sparkserve.recipes.kept import keep_values, read_kept
from tests.support.planning import command, only, plan


def kept(name="qwen3-4b"):
    return {entry.name: entry.value for entry in read_kept(name)[0]}


def test_a_kept_value_beats_dot_env_for_that_recipe_alone_and_yields_to_the_command_line(home, tmp_path):
    assert main(["set", "qwen3-4b", "MAX_NUM_SEQS=3", "PORT=8123"]) == 0
    line = command(plan(tmp_path, env="MAX_NUM_SEQS=5\n"))
    assert "--max-num-seqs 3" in line and "--port 8123" in line
    assert "--max-num-seqs 5" in command(plan(tmp_path, "demo"))
    assert "--max-num-seqs 7" in command(plan(tmp_path, e={"MAX_NUM_SEQS": "7"}))
    assert main(["set", "qwen3-4b", "--unset", "MAX_NUM_SEQS", "PORT"]) == 0
    assert "--max-num-seqs 5" in command(plan(tmp_path))
    assert not (home / "settings/qwen3-4b.env").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["MAX_NUM_SEQS=many"], "[bad-setting]"),
        (["MAX_NUM_SEQ=4"], "Did you mean MAX_NUM_SEQS?"),
        (["DSPARK_TOKENS=3"], "[unused-setting]"),
        (["MAX_NUM_SEQS="], "[empty-env]"),
        (["RECIPE=demo"], "cannot be kept for one recipe"),
        (["--unset", "PORT"], "[not-kept]"),
    ],
)
def test_one_bad_value_keeps_none(home, capsys, words, said):
    assert main(["set", "qwen3-4b", "MAX_MODEL_LEN=4096", *words]) == 1
    assert said in capsys.readouterr().err and kept() == {}


def test_a_key_is_neither_shown_nor_readable_by_others(home, capsys):
    assert main(["set", "qwen3-4b", "API_KEY=key-7f3a-7f3a"]) == 0
    assert "7f3a" not in capsys.readouterr().err
    assert (home / "settings/qwen3-4b.env").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("value", ["a b", "a #b", "$HOME", """--x '{"a": 1}'""", "'a'", " a ", "a\\b", "é"])
def test_a_value_reads_back_as_it_was_given(home, value):
    keep_values("mine", {"X": value})
    assert read_kept("mine")[1] == [] and kept("mine") == {"X": value}


def test_a_value_cannot_add_a_line(home):
    with pytest.raises(Refusal):
        keep_values("mine", {"A": "1", "X": "1\nPORT=1"})
    assert kept("mine") == {}


def test_the_other_lines_of_a_file_edited_by_hand_stay(home):
    path = keep_values("mine", {"A": "1"})
    path.write_bytes(b"\xef\xbb\xbf# why\r\nA=1\r\n\r\nB=2\r\nC=3 # so")
    keep_values("mine", {"A": None, "B": "4", "D": "5"})
    assert path.read_text() == "# why\n\nB=4\nC=3 # so\nD=5\n"


def test_a_mistake_in_the_file_names_its_line(home, tmp_path):
    keep_values("qwen3-4b", {"PORT": "8001", "MAX_NUM_SEQS": "many"})
    assert "qwen3-4b.env, line 2" in only(plan(tmp_path), "bad-setting")


def test_the_container_plans_with_kept_values_and_extends_under_plain_compose(tmp_path, monkeypatch):
    monkeypatch.setattr(user, "in_our_container", lambda: True)
    monkeypatch.setattr(user, "PROJECT", tmp_path)
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_121a")
    monkeypatch.setenv("PORT", "8001")  # Compose passes .env on as variables, too
    (tmp_path / ".env").write_text("PORT=8001\n")
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/base.yaml").write_text("format: 1\nmodel: {repo: a/b}\nargs: {seed: 4}\n")
    (tmp_path / "recipes/mine.yaml").write_text("extends: base\n")
    keep_values("mine", {"PORT": "8002"}, tmp_path)
    line = " ".join(validate("mine").order.argv)
    assert "--seed 4" in line and "--port 8002" in line
    keep_values("mine", {"MODEL_PATH": str(tmp_path)}, tmp_path)
    assert "plain Compose cannot mount MODEL_PATH" in str(validate("mine").findings)
