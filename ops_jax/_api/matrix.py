from ops_core._ops import matrix as _matrix
from ops_jax._public import public

jagged_matmul = public(_matrix.jagged_matmul)
jagged_outer = public(_matrix.jagged_outer)
jagged_attention = public(_matrix.jagged_attention)

__all__ = ["jagged_attention", "jagged_matmul", "jagged_outer"]
