"""Processes in a gloo group on loopback, whose steps a race times as one."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist


def _serve(pipe: Connection, store: str, rank: int, count: int) -> None:
    """A request is the number of a step to take, or else a function that makes the next step."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // count))
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
    steps: list[Callable[[], Any]] = []
    while True:
        request = pipe.recv()
        try:
            if callable(request):
                steps.append(request())
            pipe.send(len(steps) - 1 if callable(request) else steps[request]())
        except (ImportError, RuntimeError, NotImplementedError) as error:
            pipe.send(error)


def _stop(processes: Sequence[BaseProcess], folder: tempfile.TemporaryDirectory[str]) -> None:
    for process in processes:
        process.kill()
        process.join()
    folder.cleanup()


class Ranks:
    """They share the cores evenly, inherit this process's allocator, and end with this object."""

    def __init__(self, count: int) -> None:
        context, folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipes, processes = [], []
        for rank in range(count):
            near, far = context.Pipe()
            arguments = far, f"{folder.name}/store", rank, count
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            processes[-1].start()
            self._pipes.append(near)
        weakref.finalize(self, _stop, processes, folder)

    def step(self, make: Callable[[], Callable[[], Any]]) -> Callable[[], list[Any]]:
        """Calls `make` on each rank. The result takes that step on all, and waits for the last."""
        return partial(self._ask, self._ask(make)[0])

    def _ask(self, request: Any) -> list[Any]:
        for pipe in self._pipes:
            pipe.send(request)
        answers = [pipe.recv() for pipe in self._pipes]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers
