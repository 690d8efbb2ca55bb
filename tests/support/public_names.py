"""A package's public names and signatures, as `tests/data/released*.json` holds them.

python -m tests.support.public_names PACKAGE > tests/data/released/PACKAGE.json

The mods import vLLM, so theirs are read from the source: see `source_names`.
"""

import ast
import inspect
import json
import pkgutil
import sys
from importlib import import_module
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "data" / "released"


def parameters(value):
    """Each as `name`, `name=` if it is optional, `*name` or `**name`; `*` goes before keyword-only ones."""
    if isinstance(value, type) and hasattr(value, "model_rebuild"):
        value.model_rebuild()  # pydantic shows the fields only once it has built the model
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    words = []
    for parameter in signature.parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(stars + parameter.name + ("" if parameter.default is parameter.empty else "="))
    return words


def defined(body):
    """The public names that these statements define, or import in order to offer them."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign):
            names = [each.id for target in node.targets for each in ast.walk(target) if hasattr(each, "id")]
        elif isinstance(node, ast.AnnAssign) and node.value:
            names = [node.target.id]
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names if alias.asname == alias.name]
        else:
            continue
        yield from ((name, node) for name in names if not name.startswith("_"))


def describe(package):
    found = {}
    for name in [
        package,
        *(info.name for info in pkgutil.walk_packages(import_module(package).__path__, f"{package}.")),
    ]:
        if name.endswith("__main__"):
            continue
        module, names = import_module(name), found.setdefault(name, {})
        for public, node in defined(ast.parse(Path(module.__file__).read_text()).body):
            is_code = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            names[public] = parameters(getattr(module, public)) if is_code else None
            for member, inner in defined(node.body) if isinstance(node, ast.ClassDef) else ():
                if isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef):
                    names[f"{public}.{member}"] = parameters(getattr(getattr(module, public), member))
    return found


def takes_every_call(old, new):
    def split(words):
        cut = words.index("*") if "*" in words else len(words)
        return [word.rstrip("=") for word in words[:cut]], {word.rstrip("=") for word in words} - {"*"}

    (old_order, old_names), (new_order, new_names) = split(old), split(new)
    needed = {word for word in new if not word.endswith("=") and not word.startswith("*")}
    return new_order[: len(old_order)] == old_order and old_names <= new_names and needed <= set(old)


def breaks(package):
    """Each released name that is gone, or that no longer takes the calls that it took."""
    for module_name, names in json.loads((RELEASED / f"{package}.json").read_text()).items():
        module = import_module(module_name)
        for name, old in names.items():
            value = module
            try:
                for part in name.split("."):
                    value = getattr(value, part)
            except AttributeError:
                yield f"{module_name}.{name} is gone"
                continue
            if old is not None and not takes_every_call(old, new := parameters(value) or []):
                yield f"{module_name}.{name} took {old}, and now takes {new}"


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(names)}" for name, names in describe(sys.argv[1]).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
