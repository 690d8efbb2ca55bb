"""Models with real configurations and file sizes, and no weights."""

import json

from sparkserve.cli.main import main
from tests.support.checkpoints import safetensors_bytes

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "max_position_embeddings": 131072,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "num_hidden_layers": 6,
    "hidden_size": 384,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
HERMES = '{% if tools %}<tool_call>{"arguments": 1}</tool_call>{% endif %}{% if add_generation_prompt %}'


def write_model(folder, config, gb=16, template=HERMES, **files):
    """A folder whose one tensor is a hole of `gb` GB. `files` are more JSON files, by their stem."""
    folder.mkdir(parents=True)
    for stem, content in {"config": config, "tokenizer_config": {"chat_template": template}, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    if size := round(gb * 1e9):
        header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(8 + len(header) + size)
    return folder


def hub_files(config):
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": b"{}",
        "tokenizer_config.json": json.dumps({"chat_template": HERMES}).encode(),
        "model.safetensors": safetensors_bytes({"a": 4096}),
    }


def reported(capsys, *words):
    """Run a command with --json, and return its exit status and what it printed."""
    capsys.readouterr()
    status = main([str(words[0]), "--json", *map(str, words[1:])])
    return status, json.loads(capsys.readouterr().out)


def errors(report):
    return [finding["code"] for finding in report["findings"] if finding["level"] == "error"]
