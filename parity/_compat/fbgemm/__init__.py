"""`compat.fbgemm`, with FBGEMM's own CPU kernels as the reference."""

from parity._compat.fbgemm import dense, sparse

LIBRARY = "fbgemm_gpu"
OPS = [*sparse.OPS, *dense.OPS]
