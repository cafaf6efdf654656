"""Runs TorchRec, and anything else that calls `torch.ops.fbgemm`, on our kernels."""

from ops_torch._integrations.fbgemm_routing import Routing, route_fbgemm

__all__ = ["Routing", "route_fbgemm"]
