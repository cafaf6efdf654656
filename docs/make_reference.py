"""Writes docs/reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import ops_jax
import ops_torch

PAGE = Path(__file__).with_name("reference.md")

# The modules of `ops_core` that each section's functions are defined in.
SECTIONS = {
    "Segment ops": ("reductions", "rowwise"),
    "Jagged ops": ("_jagged", "offsets", "padding", "selection", "joining"),
    "Sorting": ("sorting", "statistics"),
    "Graphs": ("prepared", "edges", "rectified"),
    "Matrix products and attention": ("matmul", "attention"),
    "Indexing and regrouping": ("indexing", "keyed_select", "regroup"),
}

_TABLES = (
    *("lookup", "update", "sparse_gradient", "quantize", "dequantize"),
    *("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "State", "Quantized"),
)

_ONE_FRAMEWORK = {
    "Only in torch": (
        "ops_torch.nn.EmbeddingTables",
        "ops_torch.compat.pyg.accelerate",
        "ops_torch.compat.pyg.fusion_report",
        "ops_torch.compat.torchrec.accelerate",
        "ops_torch.compat.transformers.register",
        "ops_torch.compat.grouped_mm",
    ),
    "Only in JAX": (
        "ops_jax.nn.EmbeddingTables",
        "ops_jax.nn.value_and_grad",
        "ops_jax.compat.ragged_dot",
        "ops_jax.defer_errors",
        "ops_jax.disabled_export_checks",
        "ops_jax.platforms.portable_lowering",
    ),
}

INTRODUCTION = """\
# Reference

`ops_jax` and `ops_torch` both have everything here but the last two sections, and
[one set of rules](rules.md) holds for all of it. The names for [embedding tables](embedding.md)
are in their module `embedding`. `help()` shows the same text.

In shapes, `N` counts rows and `S` segments, and `...` is any further axes. [Slack](rules.md#terms)
is the rows that are in no segment, and a capacity is a number of rows, slack included.
[Bad data](rules.md#how-bad-data-is-raised) is values that make an op raise. In the examples,
`array` is `jax.numpy.array` or `torch.tensor`.

[Many devices](distributed.md) and [other libraries' names](coming-from.md) have their own pages.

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
    return [p for p in found.values() if p.name != "self"]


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


def _members(cls: type) -> str:
    rows = ["| Member | |", "|---|---|"]
    for name in (name for base in reversed(cls.__mro__) for name in vars(base) if name[0] != "_"):
        member = getattr(cls, name)
        text = " ".join((inspect.getdoc(member) or "").split())
        text = re.sub(r"As `((segment|jagged)_\w+)`", r"As [`\1`](#\1)", text)
        rows.append(f"| {_call(name, member) if callable(member) else f'`{name}`'} | {text} |")
    return "\n".join(rows)


def _entry(name: str, documented: Any) -> str:
    blocks = [_markdown(block) for block in (inspect.getdoc(documented) or "").split("\n\n")]
    if documented is ops_torch.Jagged:
        blocks.append(_members(documented))
    return "\n\n".join([f"### {name}", _call(documented.__name__, documented), *blocks]) + "\n"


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
        found[title] = {f.__name__: f for own in modules for f in functions if _origin(f)[0] == own}
    found["Embedding tables"] = {name: getattr(ops_torch.embedding, name) for name in _TABLES}
    listed = {name for own in found.values() for name in own}
    found["Others"] = {f.__name__: f for f in functions if f.__name__ not in listed}
    for title, paths in _ONE_FRAMEWORK.items():
        found[title] = {path: _named(path) for path in paths}
    return found


def page() -> str:
    contents, body = [], []
    for title, entries in sections().items():
        links = (f"[{name}](#{name.lower().replace('.', '')})" for name in entries)
        contents.append(f"- **{title}:** {', '.join(links)}\n")
        body += [f"## {title}\n", *(_entry(*entry) for entry in entries.items())]
    return "\n".join([INTRODUCTION, "".join(contents), *body])


if __name__ == "__main__":
    PAGE.write_text(page())
