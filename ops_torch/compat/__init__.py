"""Other libraries' interfaces, over our ops.

The modules `pyg` and `torchrec` need those libraries, and so are imported only when asked for.
"""

from ops_torch.compat import fbgemm, torch_scatter

__all__ = ["fbgemm", "torch_scatter"]
