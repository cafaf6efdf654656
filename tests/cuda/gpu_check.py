"""Builds jagged-ops for this machine's GPU, tests it there and times it: `make gpu-check`.

It needs nvcc and a Python with torch, JAX, pytest, hypothesis and scikit-build-core. Nothing is
downloaded, and nothing is installed outside build/gpu-check, where the logs go too.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/gpu-check"
PYTHON = FOLDER / "venv/bin/python"
DEADLINE = time.monotonic() + 570
NEEDED = ["torch", "jax", "pytest", "hypothesis", "scikit_build_core", "pip"]
WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
SETTINGS = {
    "JAGGED_OPS_CUDA": "ON",
    "JAGGED_OPS_CUDA_ARCHS": "native",
    "JAGGED_OPS_TEST_GPU": "1",
    "OMP_NUM_THREADS": "2",
    "PYTHONUNBUFFERED": "1",
    # Several processes share the card, and even one call is to make a command buffer.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1",
}
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = "tests/cuda/on_device"


def step(name, command, show=False, may_be_cut=False, **settings):
    """Runs `command` until the deadline at most, and returns whether it passed."""
    log, start = FOLDER / f"{name.replace(' ', '-')}.log", time.monotonic()
    with log.open("w") as out:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | SETTINGS | settings,
            stdout=out,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(max(1, DEADLINE - start)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "cut short" if may_be_cut else "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(errors="replace")
    if verdict == "FAILED" and "Device not supported" in text:
        verdict = "skipped, as it does not support this device"
    details = text if show else text[-3000:] if verdict.isupper() else ""
    print(f"{name}: {verdict} ({time.monotonic() - start:.0f} s)\n{details}", end="", flush=True)
    return not verdict.isupper()


def build():
    """Into an environment of its own that sees this one's packages."""
    venv.create(FOLDER / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": FOLDER / "venv"}))
    (packages / "borrowed.pth").write_text("\n".join(filter(None, sys.path[1:])))
    install = (
        "pip install --no-index --no-build-isolation --no-deps --ignore-installed --editable ."
    )
    folder = f"--config-settings=build-dir={FOLDER / 'native'}"
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return step("build", [PYTHON, "-m", *install.split(), folder], PATH=path)


def in_parallel(*steps):
    with ThreadPoolExecutor(WORKERS) as pool:
        return all(list(pool.map(lambda run: run(), steps)))


def parity(part):
    program = f"""
import sys
from parity._cli import main
from parity._ops import OPS
names = list(dict.fromkeys(op.name for op in OPS))[{part}::{WORKERS}]
sys.exit(main(["--device", "cuda", "--op", *names]))
"""
    return lambda: step(f"parity {part + 1} of {WORKERS}", [PYTHON, "-c", program])


def tests(name, *args):
    return lambda: step(name, [*PYTEST, *args])


def sanitizer(tool):
    program = shutil.which("compute-sanitizer")
    if program is None:
        return lambda: print(f"{tool}: skipped, as compute-sanitizer is not on the PATH") or True
    options = f"--tool {tool} --error-exitcode 1 --report-api-errors no --kernel-name kns=jagged"
    command = [program, *options.split(), *PYTEST, f"{TESTS}/test_streams.py::test_schedules"]
    # With torch's cache, a stray access would land in another tensor and go unseen.
    return lambda: step(tool, command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def main():
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        return f"gpu-check: {sys.executable} lacks {', '.join(missing)}. Choose with PYTHON=."
    FOLDER.mkdir(parents=True, exist_ok=True)
    probe = "import jax, torch; print(torch.cuda.get_device_name(), jax.devices('cuda'))"
    if not step("find a GPU", [sys.executable, "-c", probe], show=True) or not build():
        return 1
    passed = in_parallel(
        tests("streams and graphs", f"{TESTS}/test_streams.py"),
        tests("bad data", f"{TESTS}/test_faults.py"),
        tests("tiles", f"{TESTS}/test_tiles.py", f"{TESTS}/test_parity.py", "-k", "not quick"),
        sanitizer("memcheck"),
        sanitizer("racecheck"),
        *map(parity, range(WORKERS)),
    )
    passed &= step("against a copy", [PYTHON, "-m", "benchmarks.against_copy"], show=True)
    peers = [PYTHON, "-m", "benchmarks", "--device", "cuda", "--seconds", "0.2"]
    passed &= step("against peers", peers, show=True, may_be_cut=True, XLA_FLAGS="")
    print(f"gpu-check: {'passed' if passed else 'FAILED'}; the logs are in {FOLDER}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
