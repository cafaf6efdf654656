"""The modules of `ops_jax.nn`."""
