"""Jinja2 expressions over a recipe's settings: sandboxed, strict and bounded."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from sparkserve.base.entries import clip
from sparkserve.base.findings import nearest, refuse
from sparkserve.flags.values import as_text as as_text

if TYPE_CHECKING:
    from jinja2.sandbox import SandboxedEnvironment

MAX_LENGTH = 10_000
MAX_TEMPLATES = 1_000
MAX_OUTPUT = 131_072
"""Characters that one template may take from the settings, and may make."""
_FILTERS = (
    "abs",
    "first",
    "float",
    "int",
    "last",
    "length",
    "list",
    "lower",
    "max",
    "min",
    "sort",
    "unique",
    "upper",
)
_MAX_RANGE = 1024


def literal(text: str) -> str:
    """A template that renders to exactly `text`."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if "{{" in text else text


def render(value: Any, context: Mapping[str, Any], where: str) -> Any:
    """Fill in every string inside `value`. A string that is one expression keeps that expression's type."""
    if isinstance(value, dict):
        return {key: render(item, context, where) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, context, where) for item in value]
    if not isinstance(value, str) or "{{" not in value:
        return value

    try:
        return _evaluate(value, context)
    except Exception as problem:  # noqa: BLE001 - an expression is a program, and may raise anything
        name = str(problem).split("'")[1] if str(problem).endswith("' is undefined") else None
        guess = name and nearest(name, context)
        raise refuse(
            "bad-template",
            f"cannot evaluate {clip(value)} ({where}): {problem}",
            f"Did you mean {guess}?" if guess else f"Use expressions over these names: {', '.join(context)}.",
        ) from None


def require_bounded(templates: Any, context: Mapping[str, Any], label: str) -> None:
    """Refuse a recipe whose templates are each within the limits, and together too many or too large."""
    text = as_text(templates)
    if text.count("{{") > MAX_TEMPLATES:
        message = f"{label} has over {MAX_TEMPLATES:,} expressions"
        raise refuse("bad-template", message, "Write the values out.")
    sizes = {"range": 5 * _MAX_RANGE} | {name: len(as_text(value)) for name, value in context.items()}
    words = (
        word for inside in text.split("{{")[1:] for word in re.findall(r"\w+", inside.rpartition("}}")[0])
    )
    if sum(sizes.get(word, 0) for word in words) > 8 * MAX_OUTPUT:
        message = f"the expressions of {label} would make more than {8 * MAX_OUTPUT:,} characters"
        raise refuse("bad-template", message, "Put a long text in a file, and name that.")


def names_in(value: Any) -> set[str]:
    """The names that the templates inside `value` mention. `render` reports the ones that do not parse."""
    text = as_text(value)
    return set(re.findall(r"[A-Za-z_]\w*", text)) if "{{" in text else set()


def _evaluate(template: str, context: Mapping[str, Any]) -> Any:
    from jinja2 import nodes

    if len(template) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
    tree = _sandbox().parse(template)
    output = tree.body[0] if len(tree.body) == 1 else None
    if not isinstance(output, nodes.Output):
        raise ValueError("only {{ expressions }} are allowed, not statements")
    for call in tree.find_all(nodes.Call):
        if not (isinstance(call.node, nodes.Name) and call.node.name == "range"):
            raise ValueError("the only function is range()")
    names = [name.name for name in tree.find_all(nodes.Name)]
    if "self" in names:
        raise ValueError("'self' is undefined")
    _check_size(context[name] for name in names if name in context)
    values = [_value(part, context) for part in output.nodes]
    _check_size(values)
    return values[0] if len(values) == 1 else "".join(map(as_text, values))


def _check_size(values: Iterable[Any]) -> None:
    if any(total > MAX_OUTPUT for total in accumulate(len(as_text(value)) for value in values)):
        raise ValueError(f"it would make more than {MAX_OUTPUT:,} characters")


def _value(expression: Any, context: Mapping[str, Any]) -> Any:
    from jinja2 import nodes

    program = nodes.Template([nodes.Assign(nodes.Name("result", "store"), expression, lineno=1)], lineno=1)
    program.set_environment(_sandbox())
    module = _sandbox().from_string(program).make_module(dict(context))
    return json.loads(json.dumps(vars(module)["result"], default=_plain))


def _plain(value: Any) -> list[Any]:
    """Turn a template's result into plain data.

    Generators become lists. An undefined name raises its own error here.
    """
    return list(value)


def _range(*bounds: int) -> list[int]:
    if len(range(*bounds)) > _MAX_RANGE:
        raise ValueError(f"range() is limited to {_MAX_RANGE} items")
    return list(range(*bounds))


@cache
def _sandbox() -> "SandboxedEnvironment":
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Bounded(ImmutableSandboxedEnvironment):
        """A sandbox that limits what operators may make.

        `*` and `%` on text, and `**`, could each fill the memory from one short line.
        """

        intercepted_binops = frozenset(("*", "%", "**"))

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            for side in (left, right):
                if not isinstance(side, int | float):
                    raise TypeError(f"{operator} needs numbers, not {str(side)!r}")
            if operator == "**" and (abs(right) > 64 or abs(left) > 2**64):
                raise ValueError("that power is too large")
            return super().call_binop(context, operator, left, right)

    sandbox = Bounded(undefined=StrictUndefined, keep_trailing_newline=True, optimized=False)
    sandbox.filters = {name: sandbox.filters[name] for name in _FILTERS}
    sandbox.globals = {"range": _range}
    return sandbox
