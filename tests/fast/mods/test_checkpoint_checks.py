import json
from math import prod
from pkgutil import resolve_name

import pytest

from sparkserve.recipes.mods import known_mods

TABLE = "layers.1.engram.embed"
ENGRAM = {"engram_layer_ids": [1], "engram_num_embeddings": [10], "engram_head_dim": 64}
ENGRAM_TENSORS = {f"{TABLE}.weight": ("F8_E4M3", [10, 64]), f"{TABLE}.scale": ("F8_E8M0", [10, 2])}
ATTENTION = "language_model.model.layers.3.self_attn"
INDEXER = {f"{ATTENTION}.index_{leaf}.weight": ("BF16", [4, 4]) for leaf in ("q_proj", "k_proj", "q_norm")}


def problems(mod, folder, tensors, config=None):
    """A tensor given as None is left out."""
    header, end = {}, 0
    for name, (dtype, shape) in ((name, tensor) for name, tensor in tensors.items() if tensor):
        start, end = end, end + prod(shape) * {"BF16": 2, "I32": 4}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return resolve_name(known_mods()[mod].checkpoint_check)(folder)


def test_sound_checkpoints_have_no_problems(tmp_path):
    assert problems("minimax-m3-indexer", tmp_path, INDEXER) == []
    assert problems("engram-disk", tmp_path, ENGRAM_TENSORS, {"text_config": ENGRAM}) == []
    mxfp4 = {"text_config": ENGRAM, "quantization_config": {"engram_embed_quant": "mxfp4"}}
    assert (
        problems("engram-disk", tmp_path, ENGRAM_TENSORS | {f"{TABLE}.weight": ("U8", [10, 32])}, mxfp4) == []
    )


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        ({f"{TABLE}.scale": None}, ENGRAM, f"has no tensor {TABLE}.scale"),
        ({f"{TABLE}.weight": ("BF16", [10, 64])}, ENGRAM, "config.json calls for F8_E4M3 [10, 64]"),
        ({f"{TABLE}.weight": ("F8_E4M3", [9, 64])}, ENGRAM, "model.safetensors is F8_E4M3 [9, 64]"),
        ({}, ENGRAM | {"engram_layer_ids": [1, 14]}, "lists 2 Engram layers and 1 table sizes"),
        ({}, {}, "describes no Engram tables"),
    ],
)
def test_engram_surprises(tmp_path, change, config, message):
    [problem] = problems("engram-disk", tmp_path, ENGRAM_TENSORS | change, {"text_config": config})
    assert message in problem


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{ATTENTION}.index_k_proj.weight": None}, f"{ATTENTION}.index_k_proj.weight is missing"),
        ({f"{ATTENTION}.index_q_proj.weight": ("F8_E4M3", [4, 4])}, "index_q_proj.weight is F8_E4M3"),
        (dict.fromkeys(INDEXER), "is for MiniMax-M3"),
    ],
)
def test_indexer_surprises(tmp_path, change, message):
    [problem] = problems("minimax-m3-indexer", tmp_path, INDEXER | change)
    assert message in problem
