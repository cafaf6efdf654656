"""What nvcc made in `make install`, and what happens without CUDA."""

import importlib.metadata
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
from support import machine_code
from support.cuda_device import cpu_tensors_to_cuda, needs_cuda_library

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
# Nor do CUB's, but for a copy within the device when there are no bits to sort by.
CALLS_OF_CUB = {
    "cudaLaunchKernelExC",
    "cudaMemcpyAsync",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    "cudaDeviceGetAttribute",
    "cudaGetDeviceCount",
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaSetDevice",
}
TENSOR_CORES = "LDGSTS.*128 LDSM HMMA"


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


def _uses_cub(source):
    return re.search("cub/|scan_cuda.cuh", Path(_commands()[source]["file"]).read_text())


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
    calls = {Path(file).name: names for file, names in calls.items()}
    calls = {
        file: names - CALLS_OF_CUB if _uses_cub(file) else names for file, names in calls.items()
    }
    assert [file for file, names in calls.items() if names] == ["faults.cu"]


@needs_build_folder
def test_waste_is_noticed(tmp_path):
    out = tmp_path / "probe.o"
    strict = _compile_wasteful(out)
    assert strict.returncode != 0
    assert "spilled" in strict.stderr + strict.stdout
    errors = ["--Werror=all-warnings", "-Xptxas=--warning-as-error"]
    assert _compile_wasteful(out, without=errors).returncode == 0
    assert _other_cuda_calls(out) == {"cudaMalloc", "cudaMemcpyAsync", "cudaDeviceSynchronize"}
    resources = machine_code.resources(out)
    assert [len(_heavy(resources, name)) for name in ("spills", "many_registers")] == [1, 1]
    (slow,) = _named(resources, "slow_loop")
    loops = machine_code.hot_loops(machine_code.instructions(out, slow))
    assert machine_code.waste(loops) == {"generic access", "64-bit division"}


def _named(resources, pattern):
    names = [name for name in resources if re.search(pattern, name)]
    assert names
    return names


def _heavy(resources, pattern):
    found = {name: resources[name] for name in _named(resources, pattern)}
    return [name for name, (registers, stack) in found.items() if registers > 64 or stack]


def _object(source):
    entry = _commands()[source]
    return Path(entry["directory"], entry["output"])


@needs_build_folder
def test_memory_bound_kernels_are_light():
    """Those of floats and halves. Doubles and the larger reducers get more registers."""
    resources = machine_code.resources(_loader.CUDA_LIBRARY)
    reducers = "(3Sum|7Extreme|10Normalizer|15SoftmaxPullBack)If"
    sweeps = [rf"{kind}_kernelI.*{reducers}(?!.*TermReader)" for kind in ("cuts", "fold", "map")]
    for pattern in (
        *sweeps,
        "scan_kernelI.*3SumIf",
        "move_rows_kernel",
        "move_columns",
        "(look_up_bags|update_rows)IfE",
    ):
        assert _heavy(resources, pattern) == []
    for pattern in ("HalfTileProduct", "attend", "differentiate_"):
        assert [name for name in _named(resources, pattern) if resources[name][1]] == []


@needs_build_folder
@pytest.mark.parametrize(
    ("source", "kernel", "uses"),
    [
        ("reduce_cuda.cu", "fold_kernelILi4E.*3SumIf", "LDGSTS.*128 STG.*128"),
        ("gather_reduce_cuda.cu", "fold_kernelILi8E.*3SumIf", "LDGSTS.*128 STG.*128"),
        ("softmax_cuda.cu", "map_kernelILi4E.*NormalizerIfLb0.*ReaderIf", "LDGSTS.*128 STG.*128"),
        ("scan_cuda.cu", "scan_kernelILi4E.*CumsumRuleIf", "LDGSTS.*128 STG.*128"),
        ("gather_cuda.cu", "move_rows_kernelI5uint4.*TableRows", "LDG.*128 STG.*128"),
        ("regroup_cuda.cu", "move_columnsIfLi1", "LDG.*128 STG.*128"),
        ("matmul_cuda.cu", "multiply_tilesI.*BFloat16ELb1ELi128", TENSOR_CORES),
        ("outer_cuda.cu", "sum_tilesI.*BFloat16ELi128", TENSOR_CORES),
        ("half_forward_cuda.cu", "attend_halvesI.*BFloat16ELi64ELb0", TENSOR_CORES),
        ("half_forward_cuda.cu", "attend_halvesI.*BFloat16ELi64ELb1", TENSOR_CORES),
        ("half_backward_cuda.cu", "half_queriesI.*BFloat16ELi64ELb0", TENSOR_CORES),
        ("half_backward_cuda.cu", "half_queriesI.*BFloat16ELi64ELb1", TENSOR_CORES),
        ("half_backward_cuda.cu", "half_keysI.*BFloat16ELi64ELb0", TENSOR_CORES),
        ("half_backward_cuda.cu", "half_keysI.*BFloat16ELi64ELb1", TENSOR_CORES),
    ],
)
def test_hot_loops(source, kernel, uses):
    name = _named(machine_code.resources(_object(source)), kernel)[0]
    loops = machine_code.hot_loops(machine_code.instructions(_object(source), name))
    assert [use for use in uses.split() if not re.search(use, "\n".join(loops))] == []
    assert machine_code.waste(loops) == set()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_emulator_lays_out_fragments_as_cute_does(tmp_path):
    cute = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source")
    source, program = Path(__file__).with_name("layouts.cu"), tmp_path / "layouts"
    command = ["nvcc", "-std=c++20", f"-I{cute}/include", "-x", "c++", source, "-o", program]
    subprocess.run(command, check=True)
    assert subprocess.check_output([program], text=True).split() == ["0", "0", "0", "0", "1"]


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
def test_atomics_are_on_integers_only(ptx):
    assert _having(r"\b(atom|red)\.\S*\.[us]32", ptx)
    assert _having(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx) == []


def _argument_bytes(kernel):
    end = 0
    declared = r"\.param (?:\.align (\d+) )?\.[a-z]+(\d+) [^\[,\n]*(?:\[(\d+)\])?"
    for alignment, bits, count in re.findall(declared, kernel.partition(")")[0]):
        size = int(bits) // 8
        end += -end % int(alignment or size) + size * int(count or 1)
    return end


@needs_build_folder
def test_no_kernel_takes_over_4_kb_of_arguments(ptx):
    """CUB's too, which our launches' own check does not see. An upload fills all of that room."""
    sizes = {name: _argument_bytes(code) for name, code in ptx.items()}
    assert [name for name, size in sizes.items() if size > 4096] == []
    assert [sizes[name] for name in _named(sizes, "copy_argument")] == [4096]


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
