"""What nvcc made in `make install`, and what happens without CUDA."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda_device import cpu_tensors_to_cuda, needs_cuda_library

import ops_torch
from xla_ffi import _bindings, _loader

ROOT = Path(__file__).parents[2]
COMMANDS = ROOT / "build/dev/compile_commands.json"
WASTEFUL = Path(__file__).with_name("wasteful.cu")

needs_build_folder = pytest.mark.skipif(
    not (COMMANDS.exists() and _loader.cuda_archs()), reason="needs `make install` with nvcc"
)

# None of these waits, allocates or copies.
ASYNCHRONOUS = {
    "cudaFuncGetAttributes",
    "cudaFuncSetAttribute",
    "cudaGetDevice",
    "cudaGetErrorString",
    "cudaLaunchKernel",
    "cudaMemsetAsync",
}


def _commands():
    return {Path(entry["file"]).name: entry for entry in json.loads(COMMANDS.read_text())}


def _compile_wasteful(out, without=()):
    """With the flags that the kernels get."""
    entry = _commands()["gather_cuda.cu"]
    words = shlex.split(entry["command"])
    words = [word for word in words[: words.index("-c")] if word not in without]
    command = [*words, "-c", WASTEFUL, "-o", out]
    return subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True)


def _other_cuda_calls(object_file):
    symbols = subprocess.check_output(["nm", "--undefined-only", object_file], text=True)
    return set(re.findall(r" (cu(?:da)?[A-Z]\w+)", symbols)) - ASYNCHRONOUS


@pytest.mark.skipif(
    not shutil.which("nvcc") or os.environ.get("JAGGED_OPS_CUDA") == "OFF", reason="needs nvcc"
)
def test_cuda_is_built_when_nvcc_is_found():
    archs = ops_torch.build_info()["cuda_archs"]
    assert archs
    assert all(re.fullmatch(r"sm_\d+", arch) for arch in archs)


@needs_cuda_library
def test_every_cpu_kernel_has_a_cuda_kernel():
    assert _bindings.cuda_kernels() == _bindings.cpu_kernels()


@needs_build_folder
def test_only_raising_a_fault_may_wait():
    calls = {
        entry["file"]: _other_cuda_calls(Path(entry["directory"], entry["output"]))
        for entry in json.loads(COMMANDS.read_text())
        if entry["file"].endswith(".cu")
    }
    assert [Path(file).name for file, names in calls.items() if names] == ["faults.cu"]


@needs_build_folder
def test_spills_and_waits_are_noticed(tmp_path):
    out = tmp_path / "probe.o"
    strict = _compile_wasteful(out)
    assert strict.returncode != 0
    assert "spilled" in strict.stderr + strict.stdout
    errors = ["--Werror=all-warnings", "-Xptxas=--warning-as-error"]
    assert _compile_wasteful(out, without=errors).returncode == 0
    assert _other_cuda_calls(out) == {"cudaMalloc", "cudaMemcpyAsync", "cudaDeviceSynchronize"}


@pytest.fixture(scope="module")
def ptx():
    """The code of each kernel in the library, by mangled name."""
    modules = re.findall(rb"\.version \d+\.\d+\n[^\0]*", _loader.CUDA_LIBRARY.read_bytes())
    kernels = [code for module in modules for code in module.decode().split(".entry ")[1:]]
    assert kernels
    return {code.partition("(")[0]: code for code in kernels}


def _having(pattern, ptx):
    return [name for name, code in ptx.items() if re.search(pattern, code)]


@needs_build_folder
@pytest.mark.parametrize(
    "family", ["fold_kernelILi8E", "sweepILi4E", "map_rows_kernelILi8E", "move_rows_kernelI5uint4"]
)
def test_rows_move_16_bytes_at_a_time(ptx, family):
    kernels = {name: code for name, code in ptx.items() if family in name}
    wide = r"(\.global)?(\.nc|\.wb)?\.(v4\.[buf]32|v2\.[buf]64)"
    assert _having(rf"\bld{wide}", kernels) == list(kernels)
    assert _having(rf"\bst{wide}", kernels)


@needs_build_folder
def test_atomics_are_on_integers_only(ptx):
    assert _having(r"\b(atom|red)\.\S*\.[us]32", ptx)
    assert _having(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx) == []


@needs_build_folder
def test_no_pointer_is_taken_for_local(ptx):
    """nvcc 13.0 has read global arrays as local memory, through a lambda that captured `this`."""
    assert _having(r"cvta\.to\.local", ptx) == []
    assert _having(r"\.local\b", ptx) == _having("__local_depot", ptx)


def test_without_the_library_the_error_says_how_to_rebuild():
    program = """
from xla_ffi import _bindings
_bindings.set_cuda_library("")
_bindings.check_cuda_errors()
_bindings.cuda_scratch_bytes("gather_rows_v1", 0, [], [], {})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"line 5.*built without CUDA.*JAGGED_OPS_CUDA=ON pip", done.stderr, re.S)


@needs_cuda_library
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without a driver")
def test_without_a_driver_the_library_opens_and_refuses_to_run():
    x, index = torch.ones(2, 2), torch.tensor([1])
    no_device = pytest.raises(RuntimeError, match=r"CUDA failed to find the current device: \w+")
    with no_device, cpu_tensors_to_cuda(True):
        ops_torch.index_select(x, 0, index)
    ops_torch.check_errors()
    assert ops_torch.index_select(x, 0, index).tolist() == [[1, 1]]
