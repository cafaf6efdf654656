"""`on_device` runs CUDA kernels: under `tests/emulator/run`, or on a GPU in `make gpu-check`."""

import os

from emulator import EMULATED

if not (EMULATED or os.environ.get("JAGGED_OPS_TEST_GPU")):
    collect_ignore = ["on_device"]
