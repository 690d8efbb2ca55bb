"""Checkpoints that have true headers and next to no data: sparse files, so the real size costs no disk."""

import json
from math import prod

from sparkserve_mods.deepseek_v4.dimensions import read_dimensions
from sparkserve_mods.deepseek_v4.layout import drafter_tensors, target_tensors
from sparkserve_mods.exl3 import layout as exl3
from sparkserve_mods.hybrid_iq2 import layout as hybrid

LAYOUTS = {"exl3": exl3, "hybrid-iq2": hybrid}
_MCG_MARKER = (0xCBAC1FED).to_bytes(4, "little")
_BYTES = {"U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "I16": 2, "F16": 2, "BF16": 2, "I32": 4, "F32": 4, "I64": 8}


def expected_headers(mod, config):
    """Each tensor's dtype and shape, as the mod expects them."""
    form, sizes = LAYOUTS[mod].FORMAT, read_dimensions(config)
    table = target_tensors(form, sizes) | (
        drafter_tensors(form, sizes, sizes.drafter) if sizes.drafter else {}
    )
    return {name: (expected.dtypes[0], expected.shape) for name, expected in table.items()}


def size_of(dtype, shape):
    return _BYTES[dtype] * prod(shape)


def write_hollow(folder, config, headers, shards=2):
    (folder / "config.json").write_text(json.dumps(config))
    # The codebook markers come first, as they are the only data that is written.
    names = sorted(headers, key=lambda name: not name.endswith(".mcg"))
    for shard in range(shards):
        entries, end = {}, 0
        for name in names[shard::shards]:
            dtype, shape = headers[name]
            start, end = end, end + size_of(dtype, shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(entries).encode()
        with (folder / f"model-{shard + 1:05}-of-{shards:05}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.write(_MCG_MARKER * sum(name.endswith(".mcg") for name in entries))
            file.truncate(8 + len(text) + end)
    return folder
