"""The interface of torch_scatter: its names, parameters and conventions."""
