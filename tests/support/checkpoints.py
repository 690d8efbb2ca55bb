"""Tiny checkpoints for the tests of downloading and preflight."""

import json
import random


def safetensors_bytes(sizes):
    """A well-formed file with one seeded U8 tensor for each name."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [len(data), len(data) + size]}
        data += random.Random(name).randbytes(size)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def checkpoint_files(config=None, shard_bytes=4096):
    return {
        "README.md": b"# A model\n",
        "config.json": json.dumps({"model_type": "llama", **(config or {})}).encode(),
        "tokenizer.json": b'{"version": "1.0"}',
        "tokenizer_config.json": b"{}",
        "model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
        FIRST: safetensors_bytes({"a": shard_bytes}),
        SECOND: safetensors_bytes({"b": shard_bytes}),
    }


def write_checkpoint(folder, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in checkpoint_files(config).items():
        (folder / name).write_bytes(content)
    return folder
