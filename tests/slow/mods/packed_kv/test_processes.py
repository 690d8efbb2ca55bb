"""vLLM starts its engine and workers with a pickled configuration, and loads plugins only afterwards."""

import subprocess
import sys

from tests.support.serving import clean_environment

SEND = """
import pickle, sys
from vllm.config import AttentionConfig, CacheConfig
from sparkserve_mods.packed_kv import register
register()
with open(sys.argv[1], "wb") as file:
    pickle.dump((AttentionConfig(backend="PACKED_KV"), CacheConfig(cache_dtype="kvarn_k4v2_g128")), file)
"""
RECEIVE = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    attention, cache = pickle.load(file)
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE
print(attention.backend.get_path(), STR_DTYPE_TO_TORCH_DTYPE[cache.cache_dtype])
"""


def test_a_new_process_can_read_a_configuration_that_names_the_back_end(tmp_path):
    for program in (SEND, RECEIVE):
        command = [sys.executable, "-c", program, tmp_path / "config"]
        done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert "sparkserve_mods.packed_kv.backend.PackedBackend torch.uint8" in done.stdout
