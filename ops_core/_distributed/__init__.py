"""Ops on rows that are split across devices, written over the few collectives in `group`."""
