"""A recipe from one git source, with a run.sh mod from a second, on the real vLLM in a container."""

import re

import requests

from sparkserve.image.docker import attempt
from tests.support.repositories import commit
from tests.support.serving import DEMO_MODEL, Cli, assert_chats

RECIPE = f"""\
recipe_version: "2"
model: {DEMO_MODEL}
runtime: vllm
mods: [mods/template]
defaults: {{port: 8000, max_model_len: 512}}
command: |
  vllm serve {{model}} --port {{port}} --kv-cache-memory-bytes 256M \\
    --max-model-len 256 \\
    --max-model-len {{max_model_len}} \\
    --chat-template from-the-mod.jinja
"""
MARK = "Words of the second source."
TEMPLATE = (
    f"<|im_start|>system\n{MARK}<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# The folder makes each run's layer a new one, so that the script really runs.
SCRIPT = '#!/bin/sh\n# {}\ninstall -m 644 template "$WORKSPACE_DIR/from-the-mod.jinja"\n'


def test_it_serves_with_the_mods_template(demo_image, tmp_path):
    commit(tmp_path / "first", {"recipes/small.yaml": RECIPE})
    second = commit(
        tmp_path / "second",
        {"mods/template/run.sh": SCRIPT.format(tmp_path), "mods/template/template": TEMPLATE},
    )
    cli = Cli(tmp_path)
    cli.env_file.write_text("MEMORY_GUARD_MIB=1\n")  # other work on the machine must not trip it
    cli.run("source", "add", "first", tmp_path / "first")
    assert "[missing-mod]" in cli.run("run", "@first/small", "--cpu", status=1).stderr
    cli.run("source", "add", "second", tmp_path / "second")
    cli.run("set", "@first/small", "RECIPE_DEVICE=cpu", "SERVED_MODEL_NAME=kept")

    layers = []
    try:
        with cli.serving("@first/small", "--solo") as start:
            said = start.result.stderr
            layers = re.findall(r"Building (sparkserve-layer:\S+)", said)
            assert said.index(f"{second}/mods/template/run.sh") < said.index("Applying the mod template")
            assert_chats(start.url, model="kept")
            question = {"messages": [{"role": "user", "content": "Hello"}]}
            counted = requests.post(f"{start.url}/tokenize", json=question, timeout=60).json()
            prompt = requests.post(f"{start.url}/detokenize", json={"tokens": counted["tokens"]}, timeout=60)
            assert MARK in prompt.json()["prompt"] and counted["max_model_len"] == 512
            assert "first-small" in cli.run("status", "@first/small").stdout
            assert "new-script" not in cli.run("check", "first-small").stderr
    finally:
        for layer in layers:
            attempt("image", "rm", layer)
