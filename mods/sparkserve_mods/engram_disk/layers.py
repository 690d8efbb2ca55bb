"""vLLM's Engram layer with a table that holds only the rows of the current step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.models.deepseek_v41.common.engram import Engram, EngramLayout, ParallelEngramEmbedding
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from sparkserve_mods.engram_disk.checkpoint import find_table
from sparkserve_mods.engram_disk.errors import EngramDiskError
from sparkserve_mods.engram_disk.store import RowStore, Share

logger = init_logger(f"vllm.{__name__}")


class StagedTable(ParallelEngramEmbedding):
    """An ordinary vLLM table with one row for each token and head of a step, refilled before every step.

    vLLM's own kernel dequantizes from it. Its addresses never change, so a CUDA graph can hold the lookup.
    """

    def __init__(self, layout: EngramLayout, index: int, max_tokens: int) -> None:
        heads = layout.n_hash_cols
        super().__init__(
            heads * max_tokens, layout.head_dim, (max_tokens,) * heads, packed_fp4=layout.packed_fp4
        )
        self.layer_id = layout.layer_ids[index]
        self.rows_on_disk = layout.num_embeddings[index]
        self.heads = slice(self.head_start, self.head_start + self.part_n_hash_cols)
        sizes = [size for order in layout.primes[index] for size in order]
        self.owned_rows = range(sum(sizes[: self.heads.start]), sum(sizes[: self.heads.stop]))

        slots = torch.full((max_tokens, heads), -1, dtype=torch.int32)
        slots[:, self.heads] = torch.arange(self.vocab_start_idx, self.vocab_end_idx).view(max_tokens, -1)
        self.register_buffer("slots", slots, persistent=False)
        # Graph capture looks rows up before any have been staged.
        for parameter in (self.weight, self.weight_scale_inv):
            parameter.data.view(torch.uint8).zero_()

    def _weight_loader(self, parameter: torch.nn.Parameter, tensor: torch.Tensor) -> None:
        """Check the offered table's shape, and load nothing.

        The loader offers a mapping of the whole table. Left untouched, none of it is read.
        """
        if tensor.shape != (self.rows_on_disk, parameter.shape[1]):
            raise EngramDiskError(
                f"vLLM's loader offered a tensor of shape {list(tensor.shape)} for layer {self.layer_id}, "
                f"whose table is {[self.rows_on_disk, parameter.shape[1]]}"
            )

    def fill(self, values: NDArray[np.uint8], scales: NDArray[np.uint8]) -> None:
        """Takes the rows of this rank's heads, token by token."""
        for parameter, rows in ((self.weight, values), (self.weight_scale_inv, scales)):
            parameter.data.view(torch.uint8)[: len(rows)].copy_(torch.from_numpy(rows))

    def lookup(self, indices: torch.Tensor, out: torch.Tensor, background: bool = False) -> None:
        super().lookup(self.slots[: len(indices)], out, background)


class DiskEngram(Engram):
    def _create_embedding(self, layout: EngramLayout, layer_hash_index: int) -> StagedTable:
        max_tokens = get_current_vllm_config().scheduler_config.max_num_batched_tokens
        return StagedTable(layout, layer_hash_index, max_tokens)


class Stager:
    """Fills every layer's `StagedTable` from the checkpoint in `folder`, with one batch of reads."""

    def __init__(self, tables: Sequence[StagedTable], folder: Path, cache_size: int) -> None:
        self._tables = tables
        shares = []
        for table in tables:
            stored = find_table(
                folder, table.layer_id, rows=table.rows_on_disk, dim=table.dim, packed_fp4=table.packed_fp4
            )
            shares.append(Share(stored, table.owned_rows))
            logger.info(
                "engram-disk: layer %d reads rows [%d, %d) from %s",
                table.layer_id,
                table.owned_rows.start,
                table.owned_rows.stop,
                stored.values.path,
            )
        self._store = RowStore(shares, cache_size)
        logger.info("engram-disk: the row cache holds %.2f GiB", self._store.memory / 2**30)

    def stage(self, hashes: torch.Tensor) -> None:
        """Fill the tables with the rows of this step.

        `hashes` is `[token, layer, head]`. Waits for the GPU, so it cannot run inside a graph.
        """
        with gpu_sync_allowed():
            ids = hashes.cpu().numpy()[:, :, self._tables[0].heads]
            values, scales = self._store.fetch(ids.swapaxes(0, 1).reshape(len(self._tables), -1))
            for table, table_values, table_scales in zip(self._tables, values, scales, strict=True):
                table.fill(table_values, table_scales)
