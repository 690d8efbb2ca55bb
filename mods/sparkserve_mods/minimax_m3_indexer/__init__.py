"""MiniMax-M3 checkpoints whose attention is quantized and whose indexer is not."""


def register() -> None:
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.linear import MinimaxM3QKVParallelLinearWithIndexer as RemoteFiles

    from sparkserve_mods.minimax_m3_indexer.projection import SplitIndexerLinear

    if op_registry_oot.get(RemoteFiles.__name__) is not SplitIndexerLinear:
        RemoteFiles.register_oot(SplitIndexerLinear)
