"""Writes docs/reference.md from the docstrings: `python docs/make_reference.py`."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

from flax import nnx

import ops_jax
import ops_torch

PAGE = Path(__file__).with_name("reference.md")

# The modules of `ops_core` that each section's functions are defined in.
SECTIONS = {
    "Segment ops": ("reductions", "rowwise"),
    "Jagged ops": ("_sizes", "offsets", "padding", "selection", "joining"),
    "Sorting": ("sorting", "statistics"),
    "Graphs": ("prepared", "edges", "rectified"),
    "Matrix products and attention": ("matmul", "experts", "attention"),
    "Indexing and regrouping": ("indexing", "keyed_select", "regroup"),
}

_TABLES = (
    *("batch", "lookup", "update", "sparse_gradient", "quantize", "dequantize"),
    *("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "State", "Quantized"),
)

_ONE_FRAMEWORK = {
    "Only in torch": (
        "ops_torch.accelerate",
        "ops_torch.explain",
        "ops_torch.nn.EmbeddingTables",
        "ops_torch.optim.SGD",
        "ops_torch.compat.pyg.accelerate",
        "ops_torch.compat.pyg.fusion_report",
        "ops_torch.compat.torchrec.accelerate",
        "ops_torch.compat.transformers.register",
        "ops_torch.compat.grouped_mm",
    ),
    "Only in JAX": (
        "ops_jax.accelerate",
        "ops_jax.explain",
        "ops_jax.nn.EmbeddingTables",
        "ops_jax.nn.value_and_grad",
        "ops_jax.nn.Optimizer",
        "ops_jax.sparse.value_and_grad",
        "ops_jax.sparse.Gradients",
        "ops_jax.sparse.Optimizer",
        "ops_jax.compat.ragged_dot",
        "ops_jax.compat.dot_product_attention",
        "ops_jax.defer_errors",
        "ops_jax.disabled_export_checks",
        "ops_jax.platforms.portable_lowering",
    ),
}

# These modules use another library's names. Their functions are listed in one line each, with a
# link to the conventions.
_BORROWED = {"compat.fbgemm": "fbgemm.md", "compat.torch_scatter": "coming-from.md"}

INTRODUCTION = """\
# Reference

`ops_jax` and `ops_torch` both have everything here that is not headed by the name of a package, and
[one set of rules](rules.md) holds for all of it. The names for [embedding tables](embedding.md)
are in their module `embedding`. `help()` shows the same text.

In shapes, `N` counts rows and `S` segments, and `...` is any further axes. [Slack](rules.md#terms)
is the rows that are in no segment, and a capacity is a number of rows, slack included.
[Bad data](rules.md#how-bad-data-is-raised) is values that make an op raise. In the examples,
`array` is `jax.numpy.array` or `torch.tensor`.

[Many devices](distributed.md) and [other libraries' names](coming-from.md) have their own guides.

<!-- Written by make_reference.py from the docstrings: change those, and run it. -->
"""


def _origin(function: Any) -> tuple[str, int]:
    """The module and line that define the op behind a public function."""
    op = inspect.getclosurevars(function).nonlocals.get("op", function)
    return op.__module__.rpartition(".")[2], op.__code__.co_firstlineno


def parameters(documented: Any) -> list[inspect.Parameter]:
    # Flax's metaclass hides a module's signature.
    is_class = inspect.isclass(documented) and inspect.isfunction(documented.__init__)
    found = inspect.signature(documented.__init__ if is_class else documented).parameters
    return [p for p in found.values() if p.name != "self" and p.name[0] != "_"]


def _call(name: str, documented: Any) -> str:
    bare = [p.replace(annotation=p.empty) for p in parameters(documented)]
    return f"`{name}{inspect.Signature(bare)}`"


def _arguments(block: str) -> str:
    lines = re.sub(r"\n +", " ", textwrap.dedent(block.removeprefix("Args:\n"))).splitlines()
    pairs = (line.split(": ", 1) for line in lines)
    rows = (f"| `{names.replace(', ', '`, `')}` | {text} |" for names, text in pairs)
    return "\n".join(["| Argument | |", "|---|---|", *rows])


def _markdown(block: str) -> str:
    if block.startswith("Args:\n"):
        return _arguments(block)
    if block.startswith("Returns:\n"):
        return "**Returns:** " + textwrap.dedent(block.removeprefix("Returns:\n"))
    return f"```pycon\n{block}\n```" if block.startswith(">>>") else block


def _row(name: str, member: Any) -> str:
    text = " ".join((inspect.getdoc(member) or "").split())
    text = re.sub(r"As `((segment|jagged)_\w+)`", r"As [`\1`](#\1)", text)
    return f"| {_call(name, member) if callable(member) else f'`{name}`'} | {text} |"


def _members(cls: type) -> list[str]:
    """A table of the members that our classes define, without fields or undocumented overrides."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("ops_")]
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    rows = {
        name: _row(name, getattr(cls, name))
        for base in ours
        for name, member in vars(base).items()
        if name[0] != "_" or name == "__call__"
        if inspect.isfunction(member) or isinstance(member, (property, classmethod, staticmethod))
        if member.__doc__ or name not in inherited
    }
    return ["\n".join(["| Member | |", "|---|---|", *rows.values()])] if rows else []


def _entry(name: str, documented: Any) -> str:
    blocks = [_markdown(block) for block in (inspect.getdoc(documented) or "").split("\n\n")]
    call = [_call(documented.__name__, documented)]
    if inspect.isclass(documented):
        blocks += _members(documented)
        # Flax's own signature would tie the page to one version of Flax.
        # Only our functions make `Gradients`.
        if issubclass(documented, (nnx.Variable, ops_jax.sparse.Gradients)):
            call = []
    return "\n\n".join([f"### {name}", *call, *blocks]) + "\n"


def _named(path: str) -> Any:
    package, *names = path.split(".")
    found = {"ops_jax": ops_jax, "ops_torch": ops_torch}[package]
    for name in names:
        found = getattr(found, name)
    return found


def sections() -> dict[str, dict[str, Any]]:
    """For each title, what it documents, by heading."""
    public = [getattr(ops_torch, name) for name in ops_torch.__all__]
    functions = sorted(filter(inspect.isfunction, public), key=_origin)
    found: dict[str, dict[str, Any]] = {"The container": {"Jagged": ops_torch.Jagged}}
    for title, modules in SECTIONS.items():
        found[title] = {
            f.__name__: f for module in modules for f in functions if _origin(f)[0] == module
        }
    found["Embedding tables"] = {name: getattr(ops_torch.embedding, name) for name in _TABLES}
    listed = {name for entries in found.values() for name in entries}
    listed |= {path.removeprefix("ops_torch.") for path in _ONE_FRAMEWORK["Only in torch"]}
    found["Others"] = {f.__name__: f for f in functions if f.__name__ not in listed}
    for title, paths in _ONE_FRAMEWORK.items():
        found[title] = {path: _named(path) for path in paths}
    return found


def public_names(package: str) -> dict[str, Any]:
    """Every function and class of a package's public modules, by its path within the package."""
    module, found = importlib.import_module(package), {}
    for name in module.__all__:
        if not inspect.ismodule(value := getattr(module, name)):
            found[name] = value
    for _, child, _ in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child[0] != "_":
            found |= {f"{child}.{k}": x for k, x in public_names(f"{package}.{child}").items()}
    return found


def _unlisted(listed: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """All other public names, by heading. A name that both front ends share is listed once."""
    in_jax, in_torch = public_names("ops_jax"), public_names("ops_torch")
    found = {}
    for package, names, other in (("ops_torch", in_torch, in_jax), ("ops_jax", in_jax, in_torch)):
        for path, x in names.items():
            is_shared = path in other and other[path].__doc__ == x.__doc__
            found.setdefault(path if is_shared else f"{package}.{path}", x)
    headings = {heading for entries in listed.values() for heading in entries}
    known = [x for entries in listed.values() for x in entries.values()]
    return {k: x for k, x in found.items() if k not in headings and x not in known}


def _title_of(path: str) -> str:
    if "distributed." in path or "Sharded" in path:
        return "Many devices"
    titles = {"ops_torch": "Only in torch", "ops_jax": "Only in JAX"}
    titles |= {"Edges": "Graphs", "Segments": "Graphs"}
    return titles.get(path.partition(".")[0], "Others")


def _borrowed(module: str, entries: dict[str, Any]) -> str:
    calls = (f"- {_call(x.__name__, x)}\n" for x in entries.values())
    return f"### {module}\n\nSee [its guide]({_BORROWED[module]}).\n\n{''.join(calls)}"


def page() -> str:
    listed = sections()
    texts = {
        title: {k: _entry(k, x) for k, x in section.items()} for title, section in listed.items()
    }
    borrowed: dict[str, dict[str, Any]] = {module: {} for module in _BORROWED}
    for path, x in _unlisted(listed).items():
        if (module := path.rpartition(".")[0]) in borrowed:
            borrowed[module][path] = x
        else:
            texts.setdefault(_title_of(path), {})[path] = _entry(path, x)
    texts["Other libraries' names"] = {
        k: _borrowed(k, functions) for k, functions in borrowed.items()
    }
    contents, body = [], []
    for title, entries in texts.items():
        links = (f"[{name}](#{name.lower().replace('.', '')})" for name in entries)
        contents.append(f"- **{title}:** {', '.join(links)}\n")
        body += [f"## {title}\n", *entries.values()]
    return "\n".join([INTRODUCTION, "".join(contents), *body])


if __name__ == "__main__":
    PAGE.write_text(page())
