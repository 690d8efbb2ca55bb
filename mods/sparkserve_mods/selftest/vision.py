"""DeepSeek V4's vision tower in float32, and what an image changes in Transformers' text model."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DeepseekV4ForCausalLM

from sparkserve_mods.selftest.checkpoint import Checkpoint
from sparkserve_mods.selftest.tokenizer import (
    IMAGE,
    IMAGE_END,
    IMAGE_NEWLINE,
    IMAGE_PAD,
    IMAGE_START,
)

_MARKERS = {IMAGE_START: "start", IMAGE_PAD: "pad", IMAGE_NEWLINE: "newline", IMAGE_END: "end"}
_EPSILON = 1e-6


def seeing(
    model: DeepseekV4ForCausalLM, checkpoint: Checkpoint, tokens: Sequence[int], images: Sequence[Tensor]
) -> ExitStack:
    """While this is open, the model finds these images in `tokens`, which must be its only sequence.

    An image's tokens take the tower's embeddings, attend to all of that image, and have their own gate bias.
    """
    ids = torch.tensor(tokens, device=model.device)
    features = torch.cat([encode(checkpoint, image.to(model.device)) for image in images])
    places = (ids == IMAGE).nonzero()[: len(features), 0]  # the answer may happen to hold that token too
    of_images = (ids >= IMAGE_START) & (ids <= IMAGE_END)
    mask = _visibility(ids, checkpoint.config["sliding_window"])

    def embed(_: Any, __: Any, embeddings: Tensor) -> None:
        embeddings[0, places] = features
        for token, name in _MARKERS.items():
            embeddings[0, ids == token] = checkpoint.plain(f"image_{name}")

    def attend(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, options | {"attention_mask": mask}

    def route(prefix: str, _: Any, call: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, experts, weights = call
        scores = functional.softplus(x @ checkpoint.plain(f"{prefix}weight").T).sqrt()
        chosen = (scores + checkpoint.plain(f"{prefix}bias_vl")).topk(experts.shape[1]).indices
        shares = (
            functional.normalize(scores.gather(1, chosen), p=1) * checkpoint.config["routed_scaling_factor"]
        )
        return x, chosen.where(of_images[:, None], experts), shares.where(of_images[:, None], weights)

    hooks = ExitStack()
    hooks.enter_context(model.model.embed_tokens.register_forward_hook(embed))
    hooks.enter_context(model.model.register_forward_pre_hook(attend, with_kwargs=True))
    for number, layer in enumerate(model.model.layers):
        hook = partial(route, f"layers.{number}.ffn.gate.")
        hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(hook))
    return hooks


def _visibility(ids: Tensor, window: int) -> Tensor:
    begun, ended = (ids == IMAGE_START).cumsum(0), (ids == IMAGE_END).cumsum(0) - (ids == IMAGE_END).long()
    image = begun.where(begun > ended, 0)
    places = torch.arange(len(ids), device=ids.device)
    behind = places[:, None] - places
    visible = (behind >= 0) & (behind < window) | (image[:, None] == image) & (image > 0)
    return torch.where(visible, 0, torch.finfo(torch.float32).min)[None, None]


def encode(checkpoint: Checkpoint, image: Tensor) -> Tensor:
    """The embeddings of a uint8 `[height, width, 3]` that needs no resizing, in the prompt's order."""
    config = checkpoint.config
    patch, merge = config["vision_patch_size"], config["vision_downsample_ratio"]
    rows, columns = image.shape[0] // patch, image.shape[1] // patch
    pixels = image.permute(2, 0, 1).float() / 127.5 - 1
    x = _linear(checkpoint, "vision.patch_embed.proj", functional.unfold(pixels, patch, stride=patch).T)
    angles = _angles(config, rows, columns, x.device)
    for layer in range(config["vision_n_layers"]):
        x = _block(checkpoint, f"vision.blocks.{layer}.", x, angles)
    grid = _norm(checkpoint, "vision.norm", x).T.unflatten(1, (rows, columns))
    grid = functional.pad(grid, (0, -columns % merge, 0, -rows % merge))
    merged = functional.unfold(grid, merge, stride=merge).T
    features = _linear(checkpoint, "aligner.w2", functional.gelu(_linear(checkpoint, "aligner.w1", merged)))
    # The prompt takes two rows at a time, column by column.
    pairs = features.unflatten(0, (grid.shape[1] // merge, -1)).split(2)
    return torch.cat([pair.transpose(0, 1).flatten(0, 1) for pair in pairs])


def _angles(config: dict[str, Any], rows: int, columns: int, device: torch.device) -> Tensor:
    """`[patches, half a head]`: by the patch's row, then by its column."""
    quarter = config["vision_dim"] // config["vision_n_heads"] // 4
    frequencies = config["vision_rope_theta"] ** -(torch.arange(quarter, device=device) / quarter)
    places = torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device))
    return (places[..., None] * frequencies).flatten(1)


def _block(checkpoint: Checkpoint, prefix: str, x: Tensor, angles: Tensor) -> Tensor:
    joined = _linear(checkpoint, f"{prefix}attn.wqkv", _norm(checkpoint, f"{prefix}norm1", x))
    q, k, v = joined.unflatten(1, (3, checkpoint.config["vision_n_heads"], -1)).permute(1, 2, 0, 3)
    scores = _rotate(q, angles) @ _rotate(k, angles).mT / q.shape[-1] ** 0.5
    x = x + _linear(checkpoint, f"{prefix}attn.wo", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
    gate, up = _linear(checkpoint, f"{prefix}mlp.w1", _norm(checkpoint, f"{prefix}norm2", x)).chunk(2, -1)
    return x + _linear(checkpoint, f"{prefix}mlp.w2", functional.silu(gate) * up)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def _linear(checkpoint: Checkpoint, name: str, x: Tensor) -> Tensor:
    bias = checkpoint.plain(f"{name}.bias") if f"{name}.bias" in checkpoint.tensors else None
    return functional.linear(x, checkpoint.plain(f"{name}.weight"), bias)


def _norm(checkpoint: Checkpoint, name: str, x: Tensor) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], checkpoint.plain(f"{name}.weight"), _EPSILON)
