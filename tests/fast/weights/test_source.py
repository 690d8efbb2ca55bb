import os
import re
import threading
from pathlib import Path
from unittest import mock

import pytest

from sparkserve.base import console
from sparkserve.base.findings import Refusal
from sparkserve.weights.access import without_closed_token
from sparkserve.weights.files import absent_shards
from sparkserve.weights.source import Weights, hub_cache, hub_token


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "/home/u/.cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "/xdg"}, "/xdg/huggingface/hub"),
        ({"XDG_CACHE_HOME": "/xdg", "HF_HOME": "~/hf"}, "/home/u/hf/hub"),
        ({"HF_HOME": "/hf", "HUGGINGFACE_HUB_CACHE": "/old"}, "/old"),
        ({"HUGGINGFACE_HUB_CACHE": "/old", "HF_HUB_CACHE": "/new"}, "/new"),
    ],
)
def test_the_cache_variables_rank_as_in_huggingface_hub(env, expected):
    assert hub_cache({"HOME": "/home/u", **env}) == Path(expected)


@pytest.mark.parametrize(
    "arguments",
    [("a/b/c",), ("../x",), ("a--b/c",), ("https://huggingface.co/a/b",), ("a/b", "../../x"), ("a/b", "")],
)
def test_bad_names_are_refused(arguments):
    with pytest.raises(Refusal):
        Weights(*arguments)


def test_a_mangled_token_is_refused_without_showing_it():
    with pytest.raises(Refusal) as caught:
        hub_token({"HF_TOKEN": "hf_abc def"})
    assert "HF_TOKEN" in str(caught.value) and "hf_abc" not in str(caught.value)


def test_only_a_token_that_cannot_be_read_is_hidden_from_the_engine(tmp_path):
    env = {"HF_HOME": str(tmp_path)}
    assert without_closed_token(env) == {}
    (tmp_path / "token").write_text("hf_mine")
    assert without_closed_token(env) == {}
    with mock.patch.object(Path, "open", side_effect=PermissionError):  # root, who may run this, reads all
        assert without_closed_token(env) == {"HF_TOKEN_PATH": os.devnull}


def test_shards_may_count_from_zero():
    assert absent_shards(["m-00000-of-00002.safetensors", "m-00001-of-00002.safetensors"]) == []


def test_progress_comes_as_plain_lines(monkeypatch):
    monkeypatch.setattr(console, "_FIRST_INTERVAL", 0.01)
    lines, seen = [], threading.Event()
    meter = console.ParallelTransfer("Downloading a/b", 2**30, lambda line: (lines.append(line), seen.set()))
    meter.advance(2**28)
    assert meter.run(seen.wait, [30]) == [True]
    assert re.fullmatch(r"Downloading a/b: 25% of 1.0 GiB, [\d.]+ \w+/s, \d+:\d\d:\d\d left", lines[0])
