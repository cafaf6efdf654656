"""Runs fuzz.cc on every kernel. JAGGED_OPS_FUZZ_SEED picks other cases."""

import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from emulator import EMULATED
from filelock import FileLock
from fuzz.corpus import sample, write_corpus, write_samples

from ops_core._primitive import PRIMITIVES
from xla_ffi import _loader

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/fuzz"
FIRST_CASE = int(os.environ.get("JAGGED_OPS_FUZZ_SEED", "0")) * 10**9
SANITIZERS = {"plain": "", "asan": "address,undefined", "tsan": "thread"}
ENVIRONMENT = os.environ | {
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
    "ASAN_OPTIONS": "abort_on_error=1:allocator_may_return_null=1:malloc_context_size=0:"
    # The leak check can crash on what that interceptor takes for a library's thread-local storage.
    "quarantine_size_mb=16:intercept_tls_get_addr=0",
    "UBSAN_OPTIONS": "abort_on_error=1",
    "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1",
}

pytestmark = pytest.mark.skipif(EMULATED, reason="loads back ends itself")
slow = pytest.mark.slow


def _run(*command):
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def _built(kind, target):
    folder = BUILD / kind
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        source = Path(__file__).parent
        _run("cmake", "-GNinja", "-S", source, "-B", folder, f"-DSANITIZE={SANITIZERS[kind]}")
        _run("cmake", "--build", folder, "--target", target)
    return folder / (target if target == "fuzz" else f"lib{target}.so")


@functools.cache
def _emulated():
    _run(ROOT / "tests/emulator/run", "true")
    return ROOT / "build/emulator/libjagged_emulated.so"


@pytest.fixture(scope="module")
def corpus(testrun_uid):
    """Written once in a run, by whichever worker comes first. It stays, for repeating a failure."""
    folder, stamp = BUILD / "corpus", BUILD / "corpus" / testrun_uid
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD / "lock"):
        if not stamp.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write_corpus(folder)
            stamp.touch()
    return folder


def _fuzz(kind, library, samples, **cases):
    """Each case is two calls."""
    accepted = 0
    for size, count in cases.items():
        first, last = str(FIRST_CASE), str(FIRST_CASE + count)
        # TSan fails under the widest address randomisation that kernels offer.
        fixed = ["setarch", "-R"] if kind == "tsan" else []
        accepted += int(
            _run(*fixed, _built(kind, "fuzz"), library, samples, size, first, last).split()[0]
        )
    assert accepted > sum(cases.values()) / 20, "too few cases got past the kernel's checks"


@pytest.mark.parametrize("factor", [1, pytest.param(20, marks=slow)])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_installed_kernels(corpus, name, factor):
    for isa in _loader.available_isas():
        library = _loader.LIBRARY_FOLDER / f"libjagged_cpu_{isa}.so"
        _fuzz("plain", library, corpus / name, small=300 * factor, large=4 * factor)


@pytest.mark.parametrize("cases", [40, pytest.param(1000, marks=slow)])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_emulated_cuda_kernels(corpus, name, cases):
    _fuzz("asan", _emulated(), corpus / name, small=cases)


@slow
@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_million_calls_under_asan_and_ubsan(corpus, name):
    library = _built("asan", f"jagged_cpu_{_loader.current_isa()}")
    _fuzz("asan", library, corpus / name, small=500_000 // len(PRIMITIVES) + 1, large=20)


@slow
@pytest.mark.parametrize("name", PRIMITIVES)
def test_threads_under_tsan(corpus, name):
    library = _built("tsan", f"jagged_cpu_{_loader.current_isa()}")
    _fuzz("tsan", library, corpus / name, large=40)


@pytest.mark.parametrize(
    ("kind", "kernel", "report"),
    [
        ("plain", "stray_read", "case "),
        ("plain", "unwritten", "result 0 differs"),
        ("plain", "unset_scratch", "result 0 differs"),
        ("plain", "by_threads", "result 0 differs"),
        pytest.param("asan", "stray_read", "heap-buffer-overflow", marks=slow),
        pytest.param("asan", "wild_shift", "shift exponent", marks=slow),
        pytest.param("tsan", "race", "data race", marks=slow),
    ],
)
def test_the_fuzzer_catches(tmp_path, kind, kernel, report):
    def fuzz(kernel):
        table, ids = torch.arange(9), torch.arange(2000) % 9
        write_samples(tmp_path / kernel, [sample(kernel, [table, ids], [ids], {})])
        _fuzz(kind, _built(kind, "planted"), tmp_path / kernel, small=300)

    fuzz("right")
    with pytest.raises(AssertionError, match=report):
        fuzz(kernel)
