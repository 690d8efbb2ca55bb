"""Transformers' DeepSeek V4 on a tiny checkpoint's dequantized weights."""

import json

import torch
from safetensors.torch import save_file
from transformers import DeepseekV4ForCausalLM


def load_oracle(checkpoint, folder):
    """Transformers maps DeepSeek's names itself, so no table of ours stands between the two models."""
    folder.mkdir(parents=True)
    quantized = ("quantization_config", "expert_dtype", "torch_dtype")
    config = {key: value for key, value in checkpoint.config.items() if key not in quantized}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(checkpoint.dequantized(), folder / "model.safetensors")
    model, report = DeepseekV4ForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """The log-probability of each token but the first."""
    ids = torch.tensor(tokens)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
