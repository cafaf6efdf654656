"""Each op of jagged-ops, said once for both frameworks. Internal: use `ops_jax` or `ops_torch`."""

__all__: list[str] = []
