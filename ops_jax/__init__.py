"""Fast jagged and segment ops for JAX."""

# ruff: noqa: F403
from ops_jax._api import cuda as _cuda
from ops_jax._api import devices as _devices
from ops_jax._api import export as _export
from ops_jax._api import founding as _founding
from ops_jax._api import jagged as _jagged
from ops_jax._api import matrix as _matrix
from ops_jax._api import segment as _segment
from ops_jax._api import sorting as _sorting
from ops_jax._api.cuda import *
from ops_jax._api.devices import *
from ops_jax._api.export import *
from ops_jax._api.founding import *
from ops_jax._api.jagged import *
from ops_jax._api.matrix import *
from ops_jax._api.segment import *
from ops_jax._api.sorting import *

__all__ = []
__all__ += _founding.__all__
__all__ += _segment.__all__
__all__ += _sorting.__all__
__all__ += _jagged.__all__
__all__ += _matrix.__all__
__all__ += _cuda.__all__
__all__ += _devices.__all__
__all__ += _export.__all__
