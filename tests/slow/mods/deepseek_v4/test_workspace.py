"""The simulated start sees the fault of vLLM 0.35.0, which gave sparse attention a fixed 128 MiB."""

import pytest

from tests.support.deepseek_configs import RECIPES
from tests.support.dry_boot import BootFailed, boot_recipe

PREPARE = "tests.slow.mods.deepseek_v4.test_workspace:keep_the_workspace_at_128_mib"


def test_a_fixed_workspace_stops_the_capture(tmp_path):
    with pytest.raises(BootFailed, match="attention workspace insufficient for resolved plan"):
        boot_recipe(RECIPES["exl3"], tmp_path, prepare=PREPARE)


def keep_the_workspace_at_128_mib():
    from vllm.models.deepseek_v4.nvidia import flashinfer_sparse

    assert flashinfer_sparse._flashinfer_dsv4_workspace_bytes == 128 << 20
    flashinfer_sparse._require_flashinfer_dsv4_workspace_bytes = lambda size: None
