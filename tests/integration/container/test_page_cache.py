"""The page cache while the weights load."""

import mmap
import os

import pytest

from sparkserve.weights.pagecache import release_pages
from tests.support.page_cache import need_a_disk, resident_share

EAGER = "from sparkserve.container.supervisor import page_cache\n"
EAGER += "page_cache._INTERVAL = page_cache._LOG_INTERVAL = 0\n"
MIB = 1 << 20


@pytest.fixture
def shard(tmp_path):
    need_a_disk(tmp_path)
    path = tmp_path / "model" / "model.safetensors"
    path.parent.mkdir()
    path.write_bytes(os.urandom(MIB) * 64)
    release_pages(path.parent)
    return path


@pytest.fixture
def loading(supervised, shard):
    """Starts an engine that stays in its weights phase. The result waits for one more whole release."""

    def start(**script):
        prepare = f"def prepare(progress): return {{'SPARKSERVE_WEIGHTS': '{shard.parent}'}}"
        node = supervised([{"stall": "Loading model", **script}], code=EAGER + prepare)
        node.reaches(phase="weights")

        def released():
            before = node.output.count("Loading weights: MemFree")
            node.until(lambda: node.output.count("Loading weights: MemFree") >= before + 2)

        return released

    return start


def test_what_the_loader_is_done_with_goes_and_what_it_has_mapped_stays(loading, shard):
    released = loading()
    with shard.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        assert len(view[:]) == 64 * MIB
        released()
        assert resident_share(shard) == 1
    released()
    assert resident_share(shard) == 0


def test_a_loader_that_prefetches_keeps_its_pages(loading, shard):
    released = loading(say="Prefetching checkpoint files into page cache started (in background)")
    shard.read_bytes()
    released()
    assert resident_share(shard) == 1
