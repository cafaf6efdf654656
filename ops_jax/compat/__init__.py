"""Other libraries' interfaces, over our ops."""

from ops_jax.compat import fbgemm, torch_scatter

__all__ = ["fbgemm", "torch_scatter"]
