"""One declaration for each kernel. Importing this package fills `PRIMITIVES`."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
