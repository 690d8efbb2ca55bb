"""What can be told from a model's text alone."""

import re
import zlib

_TOOL_MARKUP = re.compile(
    r"</?(?:[\w-]+:)?(?:tool_calls?|toolcall|function_calls?|invoke|arg_key)\b[^>]{0,80}>"
    r"|<function=|<parameter[= ]|\[TOOL_CALLS\]|to=functions\."
    r"|<[|\uff5c](?:DSML|python_tag|tool[_\u2581]call|call[|\uff5c])[^>]{0,80}>?"
    r"|\{\s*\"name\"\s*:\s*\"\w+\"\s*,\s*\"(?:arguments|parameters)\"",
    re.IGNORECASE,
)
_REASONING_MARKUP = re.compile(
    r"</?(?:[\w-]+:)?think(?:ing)?>|\[/?THINK\]|<\|channel\|?>|assistantfinal", re.IGNORECASE
)


def excerpt(text: str, limit: int = 160) -> str:
    """One short line, with control characters spelt out."""
    line = " ".join(text.split())
    line = line if len(line) <= limit else line[:limit] + "..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def tool_markup(text: str) -> str | None:
    found = _TOOL_MARKUP.search(text)
    return found[0] if found else None


def reasoning_markup(text: str) -> str | None:
    found = _REASONING_MARKUP.search(text)
    return found[0] if found else None


def loop(text: str) -> str | None:
    """The passage that `text` ends by repeating, if it does."""
    tail = text[-4000:]
    for period in range(1, len(tail) // 4 + 1):
        # At least four times over, and for longer than a ruled line or a refrain.
        span = max(4 * period, 120)
        if span <= len(tail) and tail[-span:-period] == tail[-span + period :]:
            return tail[-period:]
    # A loop with a counter in it never repeats exactly. English compresses to about a half.
    data = tail[-1200:].encode(errors="replace")
    if len(data) >= 600 and len(zlib.compress(data)) < 0.18 * len(data):
        return tail[-80:]
    return None
