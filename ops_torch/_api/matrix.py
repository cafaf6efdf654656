from ops_core._ops import matrix as _matrix
from ops_torch._public import public

jagged_matmul = public(_matrix.jagged_matmul)
jagged_outer = public(_matrix.jagged_outer)

__all__ = ["jagged_matmul", "jagged_outer"]
