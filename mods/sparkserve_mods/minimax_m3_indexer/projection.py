"""MiniMax-M3's attention projection, with the indexer's rows kept out of the quantized matrix."""

from collections.abc import Iterable, Iterator

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import MinimaxM3QKVParallelLinearWithIndexer, QKVParallelLinear
from vllm.model_executor.layers.quantization import QuantizationConfig

_INDEX_SHARDS = ("index_q", "index_k")
_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)


class IndexerError(ValueError):
    def __init__(self, layer: str, problem: str) -> None:
        super().__init__(layer, problem)

    def __str__(self) -> str:
        return "minimax-m3-indexer: {} {}".format(*self.args)


class SplitIndexerLinear(MinimaxM3QKVParallelLinearWithIndexer):
    """Emits `[q | k | v | index_q | index_k]` like the stock layer, from two matrices instead of one.

    compressed-tensors quantizes the layer only because its class name contains `Linear`.
    """

    shard_ids = QKVParallelLinear.shard_ids

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int,
        total_num_index_heads: int,
        index_head_size: int,
        bias: bool = False,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        replicate_index_q: bool = False,
    ) -> None:
        if (method := quant_config and quant_config.get_name()) != "compressed-tensors":
            raise IndexerError(
                prefix,
                f"has quantization {method}, not compressed-tensors. Serve this model without the mod.",
            )
        if bias or replicate_index_q or total_num_index_heads != total_num_kv_heads:
            raise IndexerError(prefix, "must have no bias, and one index head for each key-value head")
        QKVParallelLinear.__init__(
            self,
            hidden_size,
            head_size,
            total_num_heads,
            total_num_kv_heads,
            bias=False,
            quant_config=quant_config,
            prefix=prefix,
        )
        # The stock layer's loaders, which still place q, k and v, read these.
        self.total_num_index_heads = total_num_index_heads
        self.num_index_heads = self.num_kv_heads
        self.index_head_size = index_head_size
        self.replicate_index_q = False

        rows = (self.num_index_heads + 1) * index_head_size
        self.index_weight = torch.nn.Parameter(
            torch.empty(rows, hidden_size, dtype=self.params_dtype), requires_grad=False
        )
        dummy = get_current_vllm_config().load_config.load_format == "dummy"
        self._unloaded = set() if dummy else set(_INDEX_SHARDS)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        for name, tensor in weights:
            shard = getattr(tensor, "shard_id", None)
            if shard in _INDEX_SHARDS:
                self._load_index_shard(shard, name, tensor)
                yield "index_weight"
            elif hasattr(self, name):
                yield from super().load_weights([(name, tensor)])
            else:
                raise IndexerError(
                    self.prefix, f"got {shard}_proj.{name}, which its quantization_config does not describe"
                )

    def _load_index_shard(self, shard: str, name: str, tensor: torch.Tensor) -> None:
        heads = self.total_num_index_heads if shard == "index_q" else 1
        shape = [heads * self.index_head_size, self.hidden_size]
        if name != "weight" or tensor.dtype not in _UNQUANTIZED or list(tensor.shape) != shape:
            raise IndexerError(
                self.prefix,
                f"got {shard}_proj.{name} as {tensor.dtype} {list(tensor.shape)}, and needs an unquantized "
                f"{shard}_proj.weight of shape {shape}. Serve a fully quantized model without the mod.",
            )
        query_rows = self.num_index_heads * self.index_head_size
        if shard == "index_q":
            # Query heads are divided among the ranks as key-value heads are. Every rank has the one key head.
            first = self.tp_rank // self.num_kv_head_replicas * query_rows
            self.index_weight.data[:query_rows].copy_(tensor[first : first + query_rows])
        else:
            self.index_weight.data[query_rows:].copy_(tensor)
        self._unloaded.discard(shard)

    def process_weights_after_loading(self) -> None:
        """Check that the indexer's weights were loaded.

        vLLM does not look for missing weights in a quantized model.
        """
        if self._unloaded:
            names = " and ".join(f"{shard}_proj.weight" for shard in sorted(self._unloaded))
            raise IndexerError(
                self.prefix,
                f"did not get {names}, so long prompts would be answered with garbage. "
                "Repair the checkpoint with `sparkserve download RECIPE`.",
            )

    def forward(self, input_: torch.Tensor) -> tuple[torch.Tensor, None]:
        qkv, _ = super().forward(input_)
        return torch.cat([qkv, torch.nn.functional.linear(input_, self.index_weight)], dim=-1), None
