"""Checkpoints that have true headers and next to no data: sparse files, so the real size costs no disk."""

import json
from math import prod

from sparkserve_mods.deepseek_v4.dimensions import read_dimensions
from sparkserve_mods.deepseek_v4.layout import RELEASED, drafter_tensors, target_tensors
from sparkserve_mods.exl3 import layout as exl3
from sparkserve_mods.hybrid_iq2 import layout as hybrid
from sparkserve_mods.selftest.configs import K3_SHARES, KEPT_EXPERTS, drafter_config
from sparkserve_mods.selftest.pruning import pruning_plan
from tests.support.deepseek_configs import mod_of

LAYOUTS = {"exl3": exl3, "hybrid-iq2": hybrid}
_MCG_MARKER = (0xCBAC1FED).to_bytes(4, "little")
_BYTES = {
    "U8": 1,
    "I8": 1,
    "F8_E4M3": 1,
    "F8_E8M0": 1,
    "I16": 2,
    "F16": 2,
    "BF16": 2,
    "I32": 4,
    "F32": 4,
    "I64": 8,
}


def expected_headers(mod, config):
    """Each tensor's dtype and shape, as the mod expects them."""
    form, sizes = LAYOUTS[mod_of(mod)].FORMAT.fitted(config, {}), read_dimensions(config)
    table = target_tensors(form, sizes) | (
        drafter_tensors(form, sizes, sizes.drafter) if sizes.drafter else {}
    )
    headers = {name: (expected.dtypes[0], expected.shape) for name, expected in table.items()}
    for prefix, share in zip(
        ("model.", "mtp."), config["quantization_config"].get(K3_SHARES, ()), strict=False
    ):
        matrices = [name for name in headers if name.startswith(prefix) and name.endswith(".trellis")]
        for name in matrices[:: round(1 / share)] if share else ():
            headers[name] = ("I16", (*headers[name][1][:2], 48))
    return headers


def write_hollow_drafter(folder, target):
    """The part of DeepSeek's own checkpoint that holds a drafter for the configuration `target`."""
    sizes = read_dimensions(config := drafter_config(target))
    table = drafter_tensors(RELEASED, sizes, sizes.drafter)
    write_hollow(
        folder, config, {name: (each.dtypes[0], each.shape) for name, each in table.items()}, shards=1
    )
    index = dict.fromkeys(table, "model-00001-of-00001.safetensors") | {"embed.weight": "absent.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def size_of(dtype, shape):
    return _BYTES[dtype] * prod(shape)


def write_hollow(folder, config, headers, shards=2):
    (folder / "config.json").write_text(json.dumps(config))
    if KEPT_EXPERTS in config:
        _, plan = pruning_plan(config["n_routed_experts"], config[KEPT_EXPERTS])
        (folder / "REAP_K216_PLAN.json").write_text(json.dumps(plan))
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
