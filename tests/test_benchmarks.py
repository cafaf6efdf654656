"""How the benchmarks choose allocators and write their page. Nothing is timed."""

import ctypes.util
import re
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import allocators, chart, headline, report
from benchmarks.run import Row
from benchmarks.workload import OURS, WORKLOADS


def _rows(workload, kind, on_tcmalloc, on_default):
    return [
        Row(workload, "", "torch", allocator, 1, kind, {OURS: 1.0, "peer": ratio})
        for allocator, ratio in zip(allocators.ALLOCATORS, (on_tcmalloc, on_default))
    ]


HEADLINE = [
    *_rows("graph attention, whole step", "example", 2.01, 6.01),
    *_rows("PyG GATConv, train", "graph", 3.01, 9.01),
    *_rows("pad to 64", "main", 1.41, 0.39),
]


@pytest.fixture
def page(tmp_path):
    (tmp_path / "images").mkdir()
    return shutil.copy(report.DOCS / "performance.md", tmp_path / "performance.md")


def test_a_headline_run_replaces_its_part_and_the_chart_alone(page):
    before = page.read_text()
    report.write(HEADLINE, whole=False, docs=page.parent)
    text, _, written = page.read_text().partition(report.HEADLINE_MARK)
    first, _, rest = written.partition(report.END_MARK)
    assert before.startswith(text + report.HEADLINE_MARK)
    assert before.endswith(report.END_MARK + rest)
    assert "| Ratio | Ratio on the default allocator |" in first
    assert "| pad to 64 | torch | 1000 | peer 1410 | 1.41× | **0.39×** |" in first
    drawn = (page.parent / "images/speed.svg").read_text()
    assert "3.01× peer" in drawn and "9.01×" not in drawn


def test_a_whole_run_gives_each_figure_once(page, monkeypatch):
    monkeypatch.setattr(chart, "draw", lambda *_: None)
    report.write([*HEADLINE, *_rows("regroup", "main", 1.71, 1.91)], whole=True, docs=page.parent)
    first, _, rest = page.read_text().partition(report.REST_MARK)
    assert (first + rest).count("| pad to 64 |") == first.count("| pad to 64 |") == 1
    assert [line for line in rest.splitlines() if "×" in line] == [
        "| regroup | torch | 1000 | peer 1710 | 1.71× | 1.91× |"
    ]


def test_no_headline_figure_stands_among_the_others():
    rest = (report.DOCS / "performance.md").read_text().partition(report.REST_MARK)[2]
    lists = [table for table in rest.split("\n\n") if "Ours, ms" in table]
    names = [line.split(" | ")[0][2:] for table in lists for line in table.splitlines()]
    assert names and not any(map(headline.panel_of, names))


@pytest.mark.parametrize(
    "pattern", [pattern for panel in headline.PANELS.values() for pattern in panel]
)
def test_each_headline_names_a_workload(pattern):
    assert any(re.fullmatch(pattern, workload.name) for workload in WORKLOADS)


def test_each_view_drops_the_users_own_allocator(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/lib/libjemalloc.so.2:/lib/libiomp5.so")
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: f"lib{name}.so.4")
    assert list(map(allocators.preload, allocators.ALLOCATORS)) == [
        "/lib/libiomp5.so libtcmalloc_minimal.so.4",
        "/lib/libiomp5.so",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("regroup", "apt-get install libtcmalloc-minimal4"),
        ("regroup --compile --write-docs", "--write-docs needs"),
        ("headline --compile --write-docs --allocator=default", "--write-docs needs"),
        ("headline --compile --write-docs --scale=0.1", "--write-docs needs"),
    ],
)
def test_a_run_that_would_mislead_is_refused(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit):
        command.main()
    assert words in capsys.readouterr().err


def test_a_step_that_stays_on_the_cpu_gets_no_figure_for_a_gpu(monkeypatch, capsys):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    monkeypatch.setattr(allocators, "in_use", lambda: allocators.DEFAULT)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "Arrow columns", "--device=cuda"])
    command.main()
    assert capsys.readouterr().out.endswith("columns: left out, as it runs only on the CPU\n")
