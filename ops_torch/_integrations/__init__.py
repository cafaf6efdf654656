"""Adaptors to libraries that exist only for torch."""
