"""Runs the CUDA kernels under the emulator, and shows that it catches mistakes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator import EMULATED
from emulator.counts import Counts

from parity._ops import OPS

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/emulator/run"
ON_DEVICE = sorted((ROOT / "tests/cuda/on_device").glob("test_*.py"))
COMPAT = ["compat.fbgemm", "compat.torch_scatter"]

pytestmark = pytest.mark.skipif(EMULATED, reason="starts the emulator itself")


def _emulate(*python_args):
    done = subprocess.run(
        [RUN, sys.executable, *python_args], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[:8000]


@pytest.mark.parametrize("part", range(3))
def test_on_the_emulator(part):
    """In a few parts, as a process takes many seconds to start under the sanitizers."""
    _emulate("-m", "pytest", "-q", "--tb=short", *ON_DEVICE[part::3])


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["bad_input", "vmap"])
def test_shared_rules_on_the_emulator(rules):
    _emulate("-m", "pytest", "-q", "--tb=short", f"tests/rules/test_{rules}.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*dict.fromkeys(op.name for op in OPS), *COMPAT])
def test_thorough_parity_on_the_emulator(name):
    _emulate("-m", "parity", "--thorough", "--framework", "torch", "--op", name)


@pytest.mark.slow
def test_the_gpu_check_rehearses(tmp_path):
    stages = ["kernels", "parity", "rows", "--only=segment_cumsum", "--row=cumsum, width"]
    command = [sys.executable, "tests/cuda/gpu_check.py", *stages, "--rehearse", "--out", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    summary = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert [stage["verdict"] for stage in summary.values()] == ["passed"] * 3
    assert summary["rows"]["figures"]


MISTAKES = {
    "read_before_write": "wrong result",
    "write_before_read": "wrong result",
    "lockstep": "wrong result",
    "read_before_landing": "wrong result",
    "stray_read": "AddressSanitizer: heap-buffer-overflow",
    "stray_shared": "AddressSanitizer: global-buffer-overflow",
    "stray_dynamic_shared": "AddressSanitizer: heap-buffer-overflow",
    "stray_scratch": "ERROR: AddressSanitizer",
    "misaligned_load": "misaligned address",
    "divergent_shuffle": "divergent warp",
    "divergent_barrier": "divergent barrier",
    "large_block": "illegal launch",
    "tall_grid": "illegal launch",
    "much_shared": "illegal launch",
    "empty_grid": "illegal launch",
}


@pytest.fixture(scope="module")
def planted():
    subprocess.run([RUN, "true"], check=True)

    def run(name, version, seed):
        settings = {
            "JAGGED_OPS_EMULATOR_SEED": str(seed),
            "ASAN_OPTIONS": "detect_leaks=0:symbolize=0",
        }
        command = [ROOT / "build/emulator/planted", name, version]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("name", MISTAKES)
def test_the_emulator_catches(planted, name):
    for seed in range(5 if MISTAKES[name] == "wrong result" else 1):
        right, wrong = (planted(name, version, seed) for version in ("right", "wrong"))
        assert (right.returncode, right.stderr) == (0, "")
        assert wrong.returncode != 0
        assert MISTAKES[name] in wrong.stderr


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("many_launches", {"launches": 2}),
        ("every_block_reads_all", {"least_bytes": 2 * 128 * 4}),
        ("one_bank", {"bank_conflicts": 0}),
    ],
)
def test_budgets_catch(planted, name, budget):
    right, wrong = (
        Counts(*map(int, planted(name, version, 0).stdout.split()))
        for version in ("right", "wrong")
    )
    right.assert_within(**budget)
    with pytest.raises(AssertionError):
        wrong.assert_within(**budget)
