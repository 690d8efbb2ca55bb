"""The FlashInfer modules that a recipe's `warmup` may name. `container/warmup.py` compiles them."""

import re
from collections.abc import Sequence

from sparkserve.base.findings import Finding, error, nearest

# Each name with the generator, under `flashinfer.`, that FlashInfer itself calls on sm_121.
MODULES = {
    "sampling": "jit.sampling:gen_sampling_module",
    "topk": "jit.topk:gen_topk_module",
    "norm": "jit.norm:gen_norm_module",
    "page": "jit.page:gen_page_module",
    "gemm": "jit.gemm.core:gen_gemm_module",
    "gemm-fp8": "jit.gemm.core:gen_gemm_sm120_module",
    "gemm-fp4": "jit.gemm.core:gen_gemm_sm120_module_cutlass_fp4",
    "gemm-mxfp8": "jit.gemm.core:gen_gemm_sm120_module_cutlass_mxfp8",
    "quantize-fp4": "quantization.fp4_quantization:gen_fp4_quantization_sm120f_module",
    "quantize-mxfp8": "jit.fp8_quantization:gen_mxfp8_quantization_sm100_module",
    "fused-moe": "jit.fused_moe:gen_cutlass_fused_moe_sm120_module",
    "sparse-mla": "jit.mla:gen_sparse_mla_sm120_module",
}
ATTENTION = re.compile(r"attention-(64|128|256)-(bf16|fp8)")
# Decoding on sm_121. `group` is the query heads for each key-value head; `query` is 1 plus the draft tokens.
XQA = re.compile(
    r"xqa-(?P<head>64|128|256)-(?P<cache>bf16|fp8)-page(?P<page>16|32|64)"
    r"-group(?P<group>[1-9]\d?)-query(?P<query>[1-9]\d?)"
)
_FAMILIES = "attention-{64,128,256}-{bf16,fp8}, xqa-{64,128,256}-{bf16,fp8}-page{16,32,64}-groupN-queryN"


def check_modules(names: Sequence[str]) -> list[Finding]:
    findings = []
    for name in names:
        if name not in MODULES and not ATTENTION.fullmatch(name) and not XQA.fullmatch(name):
            close = nearest(name, MODULES)
            known = f"Known: {', '.join(MODULES)}, {_FAMILIES}."
            fix = f"Did you mean {close}? {known}" if close else known
            findings.append(
                error("unknown-warmup", f"there is no FlashInfer module {name!r} to warm up", fix)
            )
    return findings
