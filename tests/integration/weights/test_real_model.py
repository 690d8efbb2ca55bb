"""The main path, with the demo's model from the real Hub."""

import os
import shutil

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.pagecache import release_pages
from sparkserve.weights.preflight import check_checkpoint
from sparkserve.weights.source import Weights
from tests.support.page_cache import need_a_disk, resident_share

SMOL = Weights("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    env = {**os.environ, "HF_HUB_CACHE": str(cache)}
    yield ensure_weights(SMOL, env), env
    shutil.rmtree(cache)


def test_it_downloads_passes_the_preflight_and_then_needs_no_network(download):
    snapshot, env = download
    assert (snapshot.commit, snapshot.findings) == (SMOL.revision, ())
    assert check_checkpoint(snapshot.folder, quantizations=(), budget=2**30) == []
    assert ensure_weights(SMOL, {**env, "HF_HUB_OFFLINE": "1"}) == snapshot


def test_its_pages_are_released(download):
    folder = download[0].folder
    need_a_disk(folder)
    weights = folder / "model.safetensors"
    weights.read_bytes()
    assert resident_share(weights) > 0.5
    assert release_pages(folder) > weights.stat().st_size
    assert resident_share(weights) < 0.05


def test_a_truncated_file_is_named_and_repaired(download):
    snapshot, env = download
    os.truncate(snapshot.folder / "tokenizer.json", 1000)
    with pytest.raises(Refusal, match=r"tokenizer\.json is truncated"):
        ensure_weights(SMOL, env)
    assert ensure_weights(SMOL, env, repair=True) == snapshot
