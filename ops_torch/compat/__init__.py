"""Other libraries' interfaces, over our ops."""

from ops_torch.compat import fbgemm

__all__ = ["fbgemm"]
