"""FBGEMM's interface. Names, parameters and return orders are those of `torch.ops.fbgemm`."""
