"""The native kernels of jagged-ops and their loader. Internal: use `ops_jax` or `ops_torch`."""

__all__: list[str] = []
