import os

# Whether this process runs under tests/emulator/run.
EMULATED = "JAGGED_OPS_CUDA_EMULATOR" in os.environ
