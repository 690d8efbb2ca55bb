"""Results as one SVG picture: a panel for each figure, a bar for each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from sparkserve.probe.markdown import HEADINGS, number
from sparkserve.probe.results import Benchmark, Result
from sparkserve.probe.text import excerpt

_COLOURS = {"prose": "#0072b2", "code": "#009e73", "random": "#e69f00"}
_LABELS, _PANEL, _BAR, _ROW, _TOP, _MARGIN = 360, 220, 150, 26, 92, 16
_LETTER = 8


@dataclass(frozen=True)
class Row:
    label: str
    result: Result | None
    marked: bool = False
    """The table says something against it, beyond its result's failures and flags."""

    @property
    def starred(self) -> bool:
        return self.marked or bool(self.result and (self.result.flags or self.result.failures))


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    SubElement(parent, tag, named).text = text


def _panel(svg: Element, left: int, metric: str, results: Sequence[Result | None]) -> None:
    _add(svg, "text", HEADINGS[metric], x=left, y=_TOP - 12, font_weight="bold")
    _add(svg, "path", d=f"M{left} {_TOP - 4}v{len(results) * _ROW + 4}", stroke="#888")
    largest = max((each.spread[metric].max for each in results if each and metric in each.spread), default=0)
    scale = _BAR / largest if largest else 0
    for row, result in enumerate(results):
        top, value, end = _TOP + row * _ROW, getattr(result, metric) if result else None, float(left)
        if result and value is not None:
            low, end = (
                left + limit * scale for limit in (result.spread[metric].min, result.spread[metric].max)
            )
            colour = _COLOURS[result.workload]
            _add(svg, "rect", x=left, y=top, width=f"{value * scale:.1f}", height=18, fill=colour)
            _add(svg, "path", d=f"M{low:.1f} {top + 5}v8m0 -4H{end:.1f}m0 -4v8", stroke="#222", fill="none")
        _add(svg, "text", number(metric, value), x=f"{end + 6:.1f}", y=top + 14)


def draw(title: str, subtitle: str, rows: Sequence[Row]) -> str:
    results = [row.result for row in rows]
    metrics = ["ttft_s", "prefill_tok_s", "decode_tok_s"]
    if any(result and result.concurrency > 1 for result in results):
        metrics.append("aggregate_decode_tok_s")
    labels = [excerpt(row.label, 120) + " *" * row.starred for row in rows]
    left = max([_LABELS, *(_LETTER * len(label) for label in labels)])
    width, height = left + len(metrics) * _PANEL, _TOP + len(rows) * _ROW + 40
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"} | size
    )
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", excerpt(title, 90), x=_MARGIN, y=28, font_size=17, font_weight="bold")
    _add(svg, "text", excerpt(subtitle, 150), x=_MARGIN, y=48, fill="#555")
    for row, label in enumerate(labels):
        _add(svg, "text", label, x=left - 10, y=_TOP + row * _ROW + 14, text_anchor="end")
    for column, metric in enumerate(metrics):
        _panel(svg, left + column * _PANEL, metric, results)
    legend = "Bars are medians of cold runs; whiskers span the lowest to the highest."
    if any(row.starred for row in rows):
        legend += " * has failures or flags: see the table."
    _add(svg, "text", legend, x=_MARGIN, y=height - 14, fill="#555")
    return tostring(svg, encoding="unicode") + "\n"


def plot(benchmark: Benchmark) -> str:
    stack = benchmark.stack
    facts = [f"{name} {stack[name]}" for name in ("recipe", "image_fingerprint", "time") if stack.get(name)]
    rows = [Row(str(result.case), result) for result in benchmark.results]
    return draw(str(stack["model"]), ", ".join(facts), rows)
