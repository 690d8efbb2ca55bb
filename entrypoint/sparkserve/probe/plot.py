"""A benchmark as one SVG picture: a panel for each figure, a bar for each case."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from sparkserve.probe.markdown import HEADINGS, number
from sparkserve.probe.results import Benchmark, Result
from sparkserve.probe.text import excerpt

_COLOURS = {"prose": "#0072b2", "code": "#009e73", "random": "#e69f00"}
_LABELS, _PANEL, _BAR, _ROW, _TOP, _MARGIN = 360, 220, 150, 26, 92, 16


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(parent, tag, named).text = text


def _panel(svg: Element, left: int, metric: str, results: Sequence[Result]) -> None:
    _add(svg, "text", HEADINGS[metric], x=left, y=_TOP - 12, font_weight="bold")
    _add(svg, "path", d=f"M{left} {_TOP - 4}v{len(results) * _ROW + 4}", stroke="#888")
    largest = max((result.spread[metric].max for result in results if metric in result.spread), default=0)
    scale = _BAR / largest if largest else 0
    for row, result in enumerate(results):
        top, value, end = _TOP + row * _ROW, getattr(result, metric), float(left)
        if value is not None:
            low, end = (
                left + limit * scale for limit in (result.spread[metric].min, result.spread[metric].max)
            )
            colour = _COLOURS[result.workload]
            _add(svg, "rect", x=left, y=top, width=f"{value * scale:.1f}", height=18, fill=colour)
            _add(svg, "path", d=f"M{low:.1f} {top + 5}v8m0 -4H{end:.1f}m0 -4v8", stroke="#222", fill="none")
        _add(svg, "text", number(metric, value), x=f"{end + 6:.1f}", y=top + 14)


def plot(benchmark: Benchmark) -> str:
    results, stack = benchmark.results, benchmark.stack
    metrics = ["ttft_s", "prefill_tok_s", "decode_tok_s"]
    if any(result.concurrency > 1 for result in results):
        metrics.append("aggregate_decode_tok_s")
    width, height = _LABELS + len(metrics) * _PANEL, _TOP + len(results) * _ROW + 40
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"} | size
    )
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", excerpt(str(stack["model"]), 90), x=_MARGIN, y=28, font_size=17, font_weight="bold")
    facts = [f"{name} {stack[name]}" for name in ("recipe", "image_fingerprint", "time") if stack.get(name)]
    _add(svg, "text", excerpt(", ".join(facts), 150), x=_MARGIN, y=48, fill="#555")
    for row, result in enumerate(results):
        label = f"{result.case}{' *' if result.flags or result.failures else ''}"
        _add(svg, "text", label, x=_LABELS - 10, y=_TOP + row * _ROW + 14, text_anchor="end")
    for column, metric in enumerate(metrics):
        _panel(svg, _LABELS + column * _PANEL, metric, results)
    legend = "Bars are medians of cold runs; whiskers span the lowest to the highest."
    if any(result.flags or result.failures for result in results):
        legend += " * has failures or flags: see the table."
    _add(svg, "text", legend, x=_MARGIN, y=height - 14, fill="#555")
    return tostring(svg, encoding="unicode") + "\n"
