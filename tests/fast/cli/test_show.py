"""Each setting with its value, its source and its meaning."""

import json

from sparkserve.cli.main import main
from sparkserve.settings.general import FLAG_SETTINGS
from sparkserve.settings.meanings import FIELDS, meaning_of
from tests.support.foreign import eugr


def rows(capsys, *words):
    assert main(["show", *words, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    return {row["name"]: row for row in (*shown["settings"], *shown["variables"])}


def test_every_setting_has_a_meaning():
    unexplained = [name for name in (*FIELDS, *FLAG_SETTINGS) if not meaning_of(name)]
    assert not unexplained, "give its field a description"


def test_each_value_names_its_source(home, tmp_path, capsys):
    (tmp_path / ".env").write_text("MAX_NUM_SEQS=5\nPORT=8001\nAPI_KEY=key-7f3a-7f3a\n")
    (tmp_path / "base.yaml").write_text(
        "format: 1\nmodel: {repo: a/b}\nargs: {seed: '{{ N }}'}\nenv: {A: 1}\n"
        "settings:\n  MAX_MODEL_LEN: 512\n  N: {default: 1, maximum: 8, description: A seed.}\n"
    )
    (tmp_path / "mine.yaml").write_text("extends: base\nsettings: {N: 2}\n")
    assert main(["set", "mine", "PORT=8002"]) == 0
    found = rows(capsys, "mine", "-e", "NCCL_DEBUG=INFO")
    assert {name: (row["value"], row["source"].rpartition("/")[2]) for name, row in found.items()} == {
        "MAX_MODEL_LEN": ("512", "base.yaml, line 6"),
        "N": ("2", "mine.yaml, line 2"),
        "GPU_MEMORY_UTILIZATION": ("0.7", "the default"),
        "MAX_NUM_SEQS": ("5", ".env, line 1"),
        "MAX_NUM_BATCHED_TOKENS": (None, "left to vLLM"),
        "TENSOR_PARALLEL_SIZE": (None, "left to vLLM"),
        "SERVED_MODEL_NAME": (None, "left to vLLM"),
        "BIND_ADDRESS": ("127.0.0.1", "the default"),
        "PORT": ("8002", "mine.env, line 1"),
        "API_KEY": ("<redacted>", ".env, line 3"),
        "A": ("1", "base.yaml, line 4"),
        "NCCL_DEBUG": ("INFO", "-e"),
    }
    assert found["N"]["meaning"] == "A seed. At most 8."
    assert main(["show", "mine", "--all"]) == 0
    table = capsys.readouterr().out
    assert "BOOT_TIMEOUT" in table and "7f3a" not in table


def test_a_foreign_recipe_s_flags_count_as_its_settings(home, tmp_path, capsys):
    (tmp_path / "theirs.yaml").write_text(eugr())
    row = rows(capsys, "theirs")["MAX_MODEL_LEN"]
    assert (row["value"], row["source"]) == ("4096", "theirs.yaml, line 7")
