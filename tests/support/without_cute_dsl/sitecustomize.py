"""On PYTHONPATH, lets each process of the packed engine import MiniMax-M3, although it lacks CuTe DSL.

A GB10 does not use these kernels either.
"""

import sys
from types import ModuleType

_OPS = "vllm.models.minimax_m3.nvidia.ops"

for name, function in (
    (f"{_OPS}.index_decode_score", "minimax_m3_index_decode_score_cutedsl"),
    (f"{_OPS}.dense_gemm1_mxfp8", "can_fuse_gemm1"),
    (f"{_OPS}.finalize_allreduce_norm", "supports_fused_moe_finalize"),
    (f"{_OPS}.finalize_allreduce_norm", "init_fused_moe_finalize"),
    ("vllm.model_executor.warmup.minimax_m3_msa_warmup", "minimax_m3_msa_warmup"),
):
    setattr(sys.modules.setdefault(name, ModuleType(name)), function, lambda *_: False)
