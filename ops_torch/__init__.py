"""Fast jagged and segment ops for PyTorch."""

# ruff: noqa: F403
from ops_torch._api import cuda as _cuda
from ops_torch._api import devices as _devices
from ops_torch._api import founding as _founding
from ops_torch._api import jagged as _jagged
from ops_torch._api import matrix as _matrix
from ops_torch._api import segment as _segment
from ops_torch._api import sorting as _sorting
from ops_torch._api.cuda import *
from ops_torch._api.devices import *
from ops_torch._api.founding import *
from ops_torch._api.jagged import *
from ops_torch._api.matrix import *
from ops_torch._api.segment import *
from ops_torch._api.sorting import *

__all__ = []
__all__ += _founding.__all__
__all__ += _segment.__all__
__all__ += _sorting.__all__
__all__ += _jagged.__all__
__all__ += _matrix.__all__
__all__ += _cuda.__all__
__all__ += _devices.__all__
