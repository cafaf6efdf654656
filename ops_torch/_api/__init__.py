"""The public functions, family by family."""
