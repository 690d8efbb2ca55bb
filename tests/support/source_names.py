"""Public names and signatures read from source files, for a package that cannot be imported without vLLM.

python -m tests.support.source_names mods/sparkserve_mods > tests/data/released/sparkserve_mods.json
"""

import ast
import json
import sys
from pathlib import Path

from tests.support.public_names import defined, takes_every_call

FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef


def function_parameters(function):
    """In the notation of `public_names.parameters`."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    required = len(positional) - len(args.defaults)
    words = [arg.arg if index < required else f"{arg.arg}=" for index, arg in enumerate(positional)]
    if args.vararg:
        words.append(f"*{args.vararg.arg}")
    if args.kwonlyargs:
        words.append("*")
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        words.append(f"{arg.arg}=" if default else arg.arg)
    return [*words, f"**{args.kwarg.arg}"] if args.kwarg else words


def parameters(node):
    """A function's, a class's own `__init__`'s, or the fields of a dataclass or named tuple."""
    if isinstance(node, FUNCTION):
        return function_parameters(node)
    if not isinstance(node, ast.ClassDef):
        return None
    for member in node.body:
        if isinstance(member, FUNCTION) and member.name == "__init__":
            return function_parameters(member)[1:]
    kinds = [ast.unparse(each) for each in (*node.decorator_list, *node.bases)]
    if not any(kind.startswith(("dataclass", "NamedTuple")) for kind in kinds):
        return None
    fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
    return [f"{field.target.id}=" if field.value else field.target.id for field in fields]


def modules(package):
    found = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        found[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text()).body
    return found


def entries(name, node):
    """The name's parameters, and for a class those of its public methods."""
    found = {name: parameters(node)}
    for member, inner in defined(node.body) if isinstance(node, ast.ClassDef) else ():
        if isinstance(inner, FUNCTION):
            found[f"{name}.{member}"] = parameters(inner)
    return found


def describe(package):
    return {
        module: {key: words for name, node in defined(body) for key, words in entries(name, node).items()}
        for module, body in modules(package).items()
        if not module.endswith("__main__")
    }


def definition(sources, module, name):
    """The statement behind a name, following aliases and imports within the package. None if it is gone."""
    for node in sources.get(module, ()):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return definition(sources, node.module, alias.name) if node.module in sources else node
    node = dict(defined(sources.get(module, ()))).get(name)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
        return definition(sources, module, node.value.id) or node
    return node


def breaks(released, package):
    """Each released name that is gone, or that no longer takes the calls that it took."""
    sources = modules(package)
    for module, names in released.items():
        if module not in sources:
            yield f"{module} is gone"
            continue
        for name, old in names.items():
            owner = name.partition(".")[0]
            node = definition(sources, module, owner)
            if node is None or name not in (present := entries(owner, node)):
                yield f"{module}.{name} is gone"
            elif old is not None and not takes_every_call(old, new := present[name] or []):
                yield f"{module}.{name} took {old}, and now takes {new}"


if __name__ == "__main__":
    found = describe(Path(sys.argv[1]))
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(found[name])}" for name in found) + "\n}")
