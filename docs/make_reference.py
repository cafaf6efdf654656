"""Writes docs/reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
from pathlib import Path
from typing import Any

import ops_torch

PAGE = Path(__file__).with_name("reference.md")

# The modules of `ops_core` that each section's functions are defined in.
SECTIONS = {
    "Indexing and regrouping": ("indexing", "keyed_select", "regroup"),
    "Segment ops": ("reductions", "rowwise"),
    "Graphs": ("prepared", "edges", "rectified"),
    "Sorting": ("sorting", "statistics"),
    "Jagged ops": ("_jagged", "offsets", "padding", "selection", "joining"),
    "Matrix products and attention": ("matmul", "attention"),
}

_TABLES = (
    *("lookup", "update", "sparse_gradient", "quantize", "dequantize"),
    *("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "State", "Quantized"),
)

INTRODUCTION = """\
# Op reference

`ops_jax` and `ops_torch` both have every function here, and [one set of rules](rules.md) holds for
all of them. Those for [embedding tables](embedding.md) are in their module `embedding`.
In the examples, `array` is `jax.numpy.array` or `torch.tensor`.

<!-- Written by make_reference.py from the docstrings: change those, and run it. -->
"""


def _origin(function: Any) -> tuple[str, int]:
    """The module and line that define the op behind a public function."""
    op = inspect.getclosurevars(function).nonlocals.get("op", function)
    return op.__module__.rpartition(".")[2], op.__code__.co_firstlineno


def _entry(function: Any) -> str:
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = function.__name__ + str(inspect.Signature(bare))
    text, prompt, example = (inspect.getdoc(function) or "").partition(">>>")
    example = f"\n```pycon\n{prompt}{example}\n```\n" if prompt else ""
    return f"### {function.__name__}\n\n`{call}`\n\n{text.strip()}\n{example}"


def page() -> str:
    public = [getattr(ops_torch, name) for name in ops_torch.__all__]
    left = sorted(filter(inspect.isfunction, public), key=_origin)
    sections = {
        title: [f for module in modules for f in left if _origin(f)[0] == module]
        for title, modules in SECTIONS.items()
    }
    sections["Embedding tables"] = [getattr(ops_torch.embedding, name) for name in _TABLES]
    sections["Others"] = [f for f in left if not any(f in listed for listed in sections.values())]
    contents = "".join(
        f"- **{title}:** "
        + ", ".join(f"[{f.__name__}](#{f.__name__.lower()})" for f in functions)
        + "\n"
        for title, functions in sections.items()
    )
    body = [
        f"## {title}\n\n" + "\n".join(map(_entry, functions))
        for title, functions in sections.items()
    ]
    return "\n".join([INTRODUCTION, contents, *body])


if __name__ == "__main__":
    PAGE.write_text(page())
