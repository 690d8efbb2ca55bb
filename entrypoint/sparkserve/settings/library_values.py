"""Values on which one of the engine's libraries stops. The flag table knows only vLLM's own readers."""

import re
from collections.abc import Iterable, Iterator

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, error, warning

_ALLOCATOR = (
    r"(?!.*expandable_segments *: *+(?!True|False))[^=]*",
    "Write KEY:VALUE pairs, with a capital in True and False: expandable_segments:True",
)
# By name: the pattern of a value that works, and the fix.
_FORMS = {
    "VLLM_LOGGING_LEVEL": (
        r"(?i)debug|info|warn(ing)?|error|critical|fatal|notset",
        "Use one of: DEBUG, INFO, WARNING, ERROR, CRITICAL.",
    ),
    "PYTORCH_CUDA_ALLOC_CONF": _ALLOCATOR,
    "PYTORCH_ALLOC_CONF": _ALLOCATOR,
    "HF_ENDPOINT": (r"(?i)https?://.+", "Start it with https://."),
    "MAX_JOBS": (r"0*[1-9][0-9]*", "Set it to 1 or more."),
}


def check_library_values(entries: Iterable[Entry]) -> Iterator[Finding]:
    for entry in entries:
        if entry.name in _FORMS and not entry.blank:
            form, fix = _FORMS[entry.name]
            if not re.fullmatch(form, entry.value.strip()[:1000]):
                yield error("bad-setting", f"{entry} is not a value that its reader takes", fix)
        elif entry.name == "CUDA_VISIBLE_DEVICES" and re.fullmatch(r"[1-9](,[1-9])*", entry.value):
            yield warning("bad-setting", f"{entry} hides a Spark's only GPU, which is 0", "Remove it.")
        elif entry.name.startswith(("VLLM_", "NCCL_")) and re.search("[\uff01-\uff5e]", entry.value):
            yield warning("pasted-punctuation", f"{entry} has full-width characters", "Type it in ASCII.")
