from ops_jax._portable.attention import tiles  # noqa: F401  It fills LOWERINGS.
