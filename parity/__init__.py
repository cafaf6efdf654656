"""Proves that JAX and torch agree: `python -m parity` for our ops, `assert_parity` for yours."""

from parity._assert import assert_parity

__all__ = ["assert_parity"]
