"""What the caches compute, in plain PyTorch. It knows nothing of pages, bit layouts or steps.

Tensors are [heads, tokens, head size], and hold one sequence from its first token.
"""

import torch

from sparkserve_mods.packed_kv import formats
from sparkserve_mods.packed_kv.formats import KEY_BITS, KVARN, NVFP4, PAGE, VALUE_BITS

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def round_nvfp4(x: torch.Tensor) -> torch.Tensor:
    """Round to the nearest E2M1 value, ties to even, under an E4M3 scale for every 16 values."""
    groups = x.float().unflatten(-1, (-1, 16))
    sizes = groups.abs()
    scales = (sizes.amax(-1, keepdim=True) * (1 / 6)).clamp(2**-9, 448).to(torch.float8_e4m3fn).float()
    rounded = torch.zeros_like(sizes)
    for code in range(1, 8):
        middle = scales * (_E2M1[code - 1] + _E2M1[code]) / 2
        rounded[sizes > middle if code % 2 else sizes >= middle] = _E2M1[code]
    return (rounded * scales).copysign(groups).flatten(-2)


def hadamard(size: int, device: torch.device) -> torch.Tensor:
    """Sylvester's matrix, scaled to be its own inverse."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / size**0.5


def _spread(x: torch.Tensor, dim: int) -> torch.Tensor:
    variance = x.square().mean(dim, keepdim=True) - formats.MEAN_SHARE * x.mean(dim, keepdim=True).square()
    return (variance + 1e-12).sqrt()


def _round_rows(tile: torch.Tensor, bits: int) -> torch.Tensor:
    """Balance the variance of rows and columns, then round each row between its least and greatest value."""
    columns = torch.ones_like(tile[..., :1, :])
    for _ in range(formats.BALANCING_ROUNDS):
        columns = _spread(tile / _spread(tile / columns, -1), -2)
    # The columns' scales carry the tile's size, so that the balanced values lie between -1 and 1.
    columns = columns * (tile / columns).abs().amax((-2, -1), keepdim=True)
    columns = columns.clamp_min(2**-14).half().float()
    balanced, top, unit = tile / columns, 2**bits - 1, 2.0 ** -(14 + bits)
    low, high = balanced.aminmax(dim=-1, keepdim=True)
    step, base = ((high - low) / (top * unit)).clamp_min(2**-14).half().float() * unit, low.half().float()
    return (((balanced - base) / step).round().clamp(0, top) * step + base) * columns


def round_kvarn(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round every complete tile: keys by channel, values by token. The rest, and the first token, stay."""
    rotation, sealed = hadamard(keys.shape[-1], keys.device), keys.shape[1] // PAGE * PAGE
    rounded_keys, rounded_values = keys.float().clone(), values.float().clone()
    if sealed:
        key_tiles, value_tiles = (
            x[:, :sealed].float().unflatten(1, (-1, PAGE)) @ rotation for x in (keys, values)
        )
        rounded_keys[:, 1:sealed] = (_round_rows(key_tiles.mT, KEY_BITS).mT @ rotation).flatten(1, 2)[:, 1:]
        rounded_values[:, 1:sealed] = (_round_rows(value_tiles, VALUE_BITS) @ rotation).flatten(1, 2)[:, 1:]
    return rounded_keys, rounded_values


def rounded(cache_type: str, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values that the pages hold."""
    if cache_type == NVFP4:
        return round_nvfp4(keys), round_nvfp4(values)
    if cache_type == KVARN:
        return round_kvarn(keys, values)
    raise ValueError(f"{cache_type} is not one of {formats.CACHE_TYPES}")


def attention(
    queries: torch.Tensor,
    stored: tuple[torch.Tensor, torch.Tensor],
    own: tuple[torch.Tensor, torch.Tensor],
    scale: float,
    blocks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention for the sequence's last tokens.

    A query reads the keys and values of its own block from `own`, and those of earlier blocks from `stored`.
    `blocks`, as `choose_blocks` gives it, limits which of them.
    """
    heads, length, _ = own[0].shape
    first = length - queries.shape[1]
    grouped, outputs = queries.float().unflatten(0, (heads, -1)), []
    for start in range(first // PAGE * PAGE, length, PAGE):
        end = min(start + PAGE, length)
        keys, values = (
            torch.cat([earlier[:, :start].float(), last[:, start:end].float()], 1)[:, None]
            for earlier, last in zip(stored, own, strict=True)
        )
        positions = torch.arange(end, device=queries.device)
        rows = slice(max(start, first) - first, end - first)
        visible = positions <= positions[max(start, first) :, None]
        if blocks is not None:
            visible = visible & blocks[:, None, rows][..., positions // PAGE]
        scores = (grouped[:, :, rows] @ keys.mT * scale).masked_fill(~visible, -torch.inf)
        outputs.append(scores.softmax(-1) @ values)
    return torch.cat(outputs, 2).flatten(0, 1)


def cached_attention(
    cache_type: str,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    blocks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention through a cache. With KVarN a query's own tile is exact, however the steps were cut."""
    stored = rounded(cache_type, keys, values)
    return attention(queries, stored, (keys, values) if cache_type == KVARN else stored, scale, blocks)


def choose_blocks(queries: torch.Tensor, keys: torch.Tensor, count: int, local: int) -> torch.Tensor:
    """MiniMax-M3's choice for the last tokens, as a mask [heads, queries, blocks]. `keys` has one head.

    A token takes its last `local` blocks, and then those that hold its best keys, up to `count` in all.
    """
    length = keys.shape[1]
    scores = torch.nn.functional.pad(queries.float() @ keys.float().mT, (0, -length % PAGE))
    scores = scores.unflatten(-1, (-1, PAGE)).amax(-1)
    own = torch.arange(length - queries.shape[1], length, device=keys.device)[:, None] // PAGE
    blocks = torch.arange(scores.shape[-1], device=keys.device)
    scores = scores.masked_fill(blocks > own - local, torch.inf).masked_fill(blocks > own, -torch.inf)
    best = scores.sort(descending=True, stable=True).indices[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True) & (blocks <= own)
