"""Other libraries, imported when a peer first runs."""

from typing import Any

import torch


def fbgemm() -> Any:
    import fbgemm_gpu  # noqa: F401  Registers the ops.

    return torch.ops.fbgemm
