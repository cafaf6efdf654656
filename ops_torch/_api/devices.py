from ops_torch.distributed import jagged_all_to_all

__all__ = ["jagged_all_to_all"]
