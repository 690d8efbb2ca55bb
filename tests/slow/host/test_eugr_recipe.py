"""An eugr recipe with a run.sh mod, on the real vLLM in an image that has nothing of sparkserve's."""

import requests

from sparkserve.image.build import engine_image
from sparkserve.protocol.state import read_state
from tests.support.images import docker
from tests.support.serving import BOOT_PATIENCE, DEMO_MODEL, assert_chats
from tests.support.supervised import eventually

RECIPE = """\
recipe_version: "1"
name: Theirs
model: MODEL
container: IMAGE
mods:
  - mods/terse
defaults:
  port: 8000
  host: 127.0.0.1
  tensor_parallel: 2
  gpu_memory_utilization: 0.7
  max_model_len: 1024
env:
  GREETING: hello
command: |
  vllm serve MODEL \\
    --port {port} --host {host} \\
    --gpu-memory-utilization {gpu_memory_utilization} \\
    --max-model-len {max_model_len} \\
    --kv-cache-memory-bytes 256M \\
    --override-generation-config '{{"temperature": 0}}' \\
    --chat-template from-the-mod.jinja \\
    --flag-of-the-mod 7 \\
    -tp {tensor_parallel} \\
    --distributed-executor-backend ray
"""
# Like a real one, it edits vLLM in place, and would break it if it ran twice.
MOD = """\
#!/bin/bash
set -e
echo "$(id -u) $GREETING" >> "$WORKSPACE_DIR/applied"
install -m 600 template "$WORKSPACE_DIR/from-the-mod.jinja"
cat >> /opt/venv/lib/python3*/site-packages/vllm/entrypoints/cli/serve.py <<'END'

_before_the_mod = ServeSubcommand.subparser_init
def _with_the_mod(self, subparsers):
    parser = _before_the_mod(self, subparsers)
    parser.add_argument("--flag-of-the-mod", type=int)
    return parser
ServeSubcommand.subparser_init = _with_the_mod
END
"""
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def test_it_serves_and_survives_a_restart(owner, base_image, demo_image):
    engine = engine_image("demo", base_image)
    owner.build_image(f"FROM {engine}\nENV PATH=/opt/venv/bin:$PATH\nWORKDIR /workspace/vllm\n")
    owner.mod("terse", MOD, template=TEMPLATE)
    owner.recipe.write_text(RECIPE.replace("MODEL", DEMO_MODEL).replace("IMAGE", owner.image))
    words = ("--solo", "--cpu", "-e", "API_KEY=a-long-key", "-e", "SERVED_MODEL_NAME=one,two")

    def unknown_flags(*more):
        plan = owner.json("run", owner.recipe, "--dry-run", *words, *more, status=None)
        return [finding["level"] for finding in plan["findings"] if finding["code"] == "unknown-flag"]

    assert unknown_flags() == ["warning"]
    with owner.serving(owner.recipe, *words) as start:
        assert_chats(start.url, "a-long-key", "two")
        assert requests.post(f"{start.url}/invocations", json={}, timeout=60).status_code == 401
        assert unknown_flags() == []
        assert unknown_flags("--flag-of-nobody") == ["error"]

        folder, container = owner.state / owner.recipe.stem, owner.container
        before = read_state(folder)
        docker("restart", container)

        def is_back():
            state = read_state(folder)
            assert state.status != "failed", state.findings
            return state.healthy and state.started_at > before.started_at

        eventually(is_back, BOOT_PATIENCE, lambda: read_state(folder), pause=0.5)
        assert_chats(start.url, "a-long-key", "one")
        assert docker("exec", container, "cat", "/workspace/vllm/applied") == "0 hello"
        health = ("inspect", "--format={{.State.Health.Status}}", container)
        eventually(lambda: docker(*health) == "healthy", 120, lambda: docker(*health), pause=0.5)

        again = owner.run("run", *start.words)
        assert "already running" in again.stderr
        assert len(owner.layers) == 2
