"""PyTorch Geometric, on our kernels."""
