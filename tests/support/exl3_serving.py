"""Serves a tiny EXL3 checkpoint, and compares it with Transformers on its dequantized twin."""

from copy import deepcopy
from dataclasses import dataclass

import torch
import transformers
import yaml

from sparkserve.models.description import of_folder
from sparkserve.models.lookup import choose
from sparkserve.models.recipe import recipe_text
from tests.support.deepseek_oracle import errors, random_prompts, served_logprobs
from tests.support.serving import native_server
from tests.support.tiny_exl3 import write_tiny

TOLERANCE = 0.03
"""Mean absolute logprob error, in nats. vLLM works in bfloat16, the oracle in float32."""
NEW_TOKENS = 12


def _swap_halves(weight):
    weight.copy_(weight.roll(weight.shape[1] // 2, 1))


MISTAKES = {
    "the experts' gate and up swapped": lambda model: _swap_halves(_last(model).mlp.experts.gate_up_proj),
    "k read as v": lambda model: _last(model).self_attn.v_proj.weight.copy_(
        _last(model).self_attn.k_proj.weight
    ),
    "one block of the head's inputs lost": lambda model: model.lm_head.weight[:, :128].zero_(),
}


def _last(model):
    return getattr(model.model, "language_model", model.model).layers[-1]


@dataclass
class Served:
    answers: list
    oracle: torch.nn.Module
    log: str

    def errors(self, mistake=None):
        """The mean error over all tokens, and the median over those of decode steps."""
        model = deepcopy(self.oracle)
        if mistake:
            with torch.no_grad():
                MISTAKES[mistake](model)
        found = errors(model, self.answers)
        decoded = torch.cat([error[1 - NEW_TOKENS :] for error in found])
        return float(torch.cat(found).mean()), float(decoded.median())


def serve(kind, folder, codebook, change, **options):
    """Start the recipe that sparkserve chooses for the folder, after `change` has edited it."""
    tiny = write_tiny(kind, folder, codebook, **options)
    recipe = yaml.safe_load(recipe_text(choose(of_folder(tiny.packed), "tiny", cpu=False, nodes=(1,))))
    recipe["settings"] |= {"MAX_MODEL_LEN": 1024, "MAX_NUM_BATCHED_TOKENS": 1024}
    recipe["args"]["kv-cache-memory-bytes"] = "256M"
    env = change(recipe)
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(recipe))
    prompts = random_prompts()
    with native_server(path, folder, env) as server:
        # Together the prompts take the long path. Alone, the others take each of the two short ones.
        answers = [
            answer
            for batch in (prompts, [prompts[1][::-1]], [prompts[2][::-1]])
            for answer in served_logprobs(server.url, batch, NEW_TOKENS)
        ]
        log = server.log()
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(tiny.dequantized), "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    oracle, report = auto.from_pretrained(tiny.dequantized, dtype=torch.float32, output_loading_info=True)
    assert all(name.startswith("mtp.") for names in report.values() for name in names), report
    return Served(answers, oracle, log)


def assert_matches_and_notices_mistakes(served):
    mean, decoded = served.errors()
    planted = {mistake: round(served.errors(mistake)[0], 3) for mistake in MISTAKES}
    print(f"mean error {mean:.4f}, median in decode steps {decoded:.4f}; with a planted mistake {planted}")
    assert max(mean, decoded) < TOLERANCE < min(planted.values())
