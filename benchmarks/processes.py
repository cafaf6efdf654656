"""Runs workloads on their inputs, in a process that has the right allocator."""

from __future__ import annotations

import multiprocessing
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

import benchmarks.workloads  # noqa: F401
from benchmarks import allocators
from benchmarks.data import Data
from benchmarks.run import CpuOnlyError, Row, run_growth, run_race
from benchmarks.workload import SWEEP, WORKLOADS, Workload


def changes_to_data(options: Namespace) -> dict[str, Any]:
    return {k: v for k in vars(Data()) if (v := getattr(options, k)) is not None}


def _rows(workload: Workload, options: Namespace, allocator: str) -> Iterator[Row]:
    # The dynamic loader carries on if it cannot preload a library, so this has to be checked.
    if allocators.in_use() != allocator:
        raise RuntimeError(f"this process should be on the allocator {allocator}, and is not")
    given = changes_to_data(options)
    if "scale" in given:
        given["scale"] *= workload.data.scale
    base_data = replace(workload.data, **given)
    inputs = {str(base_data) if given else "": base_data}
    is_main, is_first_view = workload.kind == "main", allocator == options.allocators[0]
    if options.sweep and workload.sweeps and is_main and is_first_view:
        inputs |= {label: change(base_data) for label, change in SWEEP.items()}
    frameworks = [options.framework] if options.framework else ["torch", "jax"]
    grows = options.growth and is_first_view
    for label, data in inputs.items():
        race = workload.make(data)
        for framework in (name for name in frameworks if getattr(race, name)):
            row = Row(workload.name, label, framework, allocator, 1, "sweep")
            if not label or workload.kind == "gpu":
                row.target, row.kind = workload.targets[framework], workload.kind
            try:
                run_race(row, race, options.device, options.seconds, options.compile and is_main)
            except CpuOnlyError as error:
                print(f"{row.title}: left out, as {error}", flush=True)
                continue
            if grows and row.kind == "main" and framework == frameworks[0]:
                run_growth(row, workload, data, row.peer and row.peer.removesuffix(", compiled"))
            yield row


def _listed_rows(number: int, options: Namespace, allocator: str) -> list[Row]:
    return list(_rows(WORKLOADS[number], options, allocator))


def _in_a_new_process(
    workloads: Sequence[Workload], options: Namespace, allocator: str
) -> Iterator[Row]:
    with (
        mock.patch.dict(os.environ, LD_PRELOAD=allocators.preload(allocator)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        for number in map(WORKLOADS.index, workloads):
            yield from process.submit(_listed_rows, number, options, allocator).result()


def run_all(workloads: Sequence[Workload], options: Namespace) -> Iterator[Row]:
    """Each allocator's rows in turn."""
    for allocator in options.allocators:
        together = [workload for workload in workloads if not workload.runs_apart]
        if allocators.preload(allocator) == os.environ.get("LD_PRELOAD", ""):
            for workload in together:
                yield from _rows(workload, options, allocator)
        else:
            yield from _in_a_new_process(together, options, allocator)
        apart = [workload for workload in workloads if workload.runs_apart]
        yield from _in_a_new_process(apart, options, allocator)
