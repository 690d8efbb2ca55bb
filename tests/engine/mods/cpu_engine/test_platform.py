import subprocess
import sys

# The platform hides the GPUs from its process, so it is not imported into pytest's.
SCRIPT = """
from types import SimpleNamespace as Fields
from vllm.platforms import current_platform
from sparkserve_mods.cpu_engine.errors import UnsupportedOnCpu

plain = dict(hf_config=Fields(model_type="llama"), use_mla=False, is_hybrid=False, is_attention_free=False)
for speculation, cache, model in [
    (Fields(), "auto", {}),
    (None, "fp8", {}),
    (None, "auto", {"use_mla": True}),
    (None, "auto", {"is_hybrid": True}),
    (None, "auto", {"uses_mrope": True}),
]:
    parts = {"cache_config": Fields(cache_dtype=cache), "model_config": Fields(**plain | model)}
    try:
        current_platform.check_and_update_config(Fields(speculative_config=speculation, **parts))
    except UnsupportedOnCpu as refusal:
        print(refusal)
"""


def test_what_the_engine_lacks_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setenv("SPARKSERVE_MODS", "cpu-engine")
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    for feature in (
        "speculative decoding",
        "--kv-cache-dtype fp8",
        "multi-head latent",
        "Mamba",
        "multimodal",
    ):
        assert f"The cpu-engine mod does not support {feature}" in output
