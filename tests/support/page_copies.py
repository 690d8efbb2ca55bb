"""A 16-bit copy of one layer's packed cache. Its methods can be captured in a CUDA graph."""

from dataclasses import replace

import torch

from sparkserve_mods.packed_kv.formats import KVARN, PAGE
from sparkserve_mods.packed_kv.kernels import kvarn, nvfp4
from sparkserve_mods.packed_kv.kernels.step import Step
from sparkserve_mods.packed_kv.layer import Layer

FOLDER_VARIABLE = "PAGE_AUDIT_FOLDER"
COUNTS, MISTAKE = "counts.json", "mistake"
"""Files in that folder: the worker writes the first, and makes a mistake while the second exists."""


class Copies:
    def __init__(self, shape, pages, cache):
        device, tokens = cache.device, pages * PAGE
        self.shape, self.pages, self.page_bytes = shape, pages, cache.stride(0)
        # One more slot and one more page take what is not to be recorded.
        self.tokens = torch.zeros(
            2, tokens + 1, shape.heads, shape.head_size, dtype=shape.dtype, device=device
        )
        self.ended = torch.zeros(pages + 1, dtype=torch.bool, device=device)
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)
        self.packed, self.tails = shape.pages(pages, device), Layer(shape, 1.0, 1, device).tails
        ends, slots = (
            torch.tensor([0, tokens], dtype=torch.int32, device=device),
            torch.arange(tokens, device=device),
        )
        self.whole = Step(ends, ends[1:].clone(), ends[None], slots, ends, tokens, tokens, tokens)

    def record(self, step, keys, values, mistaken):
        """Returns the step to run. If `mistaken`, a page keeps the last token that it was first given."""
        slots = step.slots[: step.tokens]
        self.tokens[0, slots], self.tokens[1, slots] = keys[: step.tokens], values[: step.tokens]
        begun, ended = (
            torch.where((slots >= 0) & (slots % PAGE == at), slots // PAGE, -1) for at in (0, PAGE - 1)
        )
        self.ended.index_fill_(0, begun, False)
        again = (ended >= 0) & self.ended[ended]
        self.ended.index_fill_(0, ended, True)
        slots = torch.where(again & mistaken, -1, slots)
        self.counts[2] += again.sum()  # This comes last, since the writer may not wait for the kernel before.
        return replace(step, slots=slots)

    def compare(self, step, cache):
        """Compare the pages that lie before each request's last block."""
        if self.shape.cache_type == KVARN:
            kvarn.write(self.whole, self.packed, self.tails, *self.tokens, seal=True, keep=False)
        else:
            nvfp4.write(self.whole, self.packed, *self.tokens)
        blocks = torch.arange(step.pages.shape[1], device=cache.device)
        complete = (blocks + 1) * PAGE < step.lengths[:, None]
        read = torch.zeros_like(self.ended).index_fill_(
            0, torch.where(complete, step.pages, -1).flatten().long(), True
        )
        read = read[:-1]
        # vLLM maps its cache's memory late, so only pages in use are touched.
        held = cache[torch.arange(self.pages, device=cache.device) * read]
        self.counts[0] += read.sum()
        self.counts[1] += (read & (held != self.packed).flatten(1).any(1)).sum()

    def report(self):
        """`rewritten` counts the pages whose last token came again, after a rejected draft."""
        counts = dict(zip(("compared", "wrong", "rewritten"), self.counts.tolist(), strict=True))
        return counts | {"heads": self.shape.heads, "page_bytes": self.page_bytes}
