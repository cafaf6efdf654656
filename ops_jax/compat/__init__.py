"""Other libraries' interfaces, over our ops."""

from ops_jax.compat import fbgemm

__all__ = ["fbgemm"]
