"""Other libraries' interfaces, over our ops."""

from ops_jax._ragged_dot import ragged_dot
from ops_jax.compat import fbgemm, torch_scatter

__all__ = ["fbgemm", "ragged_dot", "torch_scatter"]
