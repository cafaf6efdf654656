"""The modules of `ops_torch.nn`."""
