"""Every example in a docstring or a page runs, and the pages agree with the code."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch
from flax import nnx

from parity._ops import OPS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "name",
    sorted(
        {op.function for op in OPS if "compat" not in op.name}
        | {"kt_regroup_arguments", "Jagged", "capacity_for"}
    ),
)
def test_docstring_example(fw, name):
    names = {**vars(fw.ops), **vars(fw.ops.embedding), "array": fw.lib.asarray}
    _assert_runs(names[name], names)


def test_the_modules_docstring_example(fw):
    names = {"torch": torch, "jnp": jnp, "nnx": nnx, "rngs": nnx.Rngs(0)}
    names |= vars(fw.ops.embedding) | vars(importlib.import_module(f"ops_{fw.name}.nn"))
    _assert_runs(names["EmbeddingTables"], names)


def _assert_runs(documented, names):
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, "example", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > 0 and failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if _snippets(page)], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    """In order, as one program. They hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    program = tmp_path / "snippets.py"
    program.write_text("\n".join(_snippets(page)))
    assert "assert" in program.read_text()
    runpy.run_path(str(program))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert made["PAGE"].read_text() == made["page"](), "run python docs/make_reference.py"
