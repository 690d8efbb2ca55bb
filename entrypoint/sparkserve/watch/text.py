"""A server's activity in words."""

from sparkserve.base.console import format_size
from sparkserve.watch.meter import Activity
from sparkserve.watch.nodes import NodeMemory


def activity_lines(activity: Activity) -> list[str]:
    """Return an indented line for each thing that is known."""
    rows = [("Model", activity.model)] if activity.model else []
    if figures := activity.figures:
        prefill, decode = _shown(figures.prefill_tok_s, ",.0f"), _shown(figures.decode_tok_s, ",.1f")
        cache = f"{_shown(figures.kv_use, '.0%')} of {_shown(figures.kv_tokens, ',')} tokens in use"
        rows += [
            ("Speed", f"prefill {prefill} tok/s, decode {decode} tok/s"),
            ("Requests", f"{_shown(figures.running)} running, {_shown(figures.waiting)} waiting"),
            ("KV cache", cache),
        ]
        if figures.cache_hit_rate is not None:
            rows.append(("Cache hits", f"{figures.cache_hit_rate:.0%} of prompt tokens since the boot"))
        if figures.draft_acceptance is not None:
            rows.append(
                ("Drafts", f"{figures.draft_acceptance:.0%} of drafted tokens accepted since the boot")
            )
    several = len(activity.nodes) > 1
    rows += [("Memory", (f"{node.address}: " if several else "") + _memory(node)) for node in activity.nodes]
    return [f"  {label:<11} {text}" for label, text in rows]


def _shown(value: float | None, form: str = "") -> str:
    return "?" if value is None else format(value, form)


def _memory(node: NodeMemory) -> str:
    free = f"{format_size(node.available_bytes)} free of {format_size(node.total_bytes)}"
    if node.floor_bytes is None:
        return free
    if not node.floor_bytes:
        return f"{free}; the guard is off"
    return f"{free}; the guard stops the engine below {format_size(node.floor_bytes)}"
