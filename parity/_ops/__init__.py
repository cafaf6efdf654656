"""The ops under test. Each module here has a list `OPS`, and shares no logic with the product."""

import importlib
import pkgutil

from parity._op import Op

OPS: list[Op] = [
    op
    for module in pkgutil.walk_packages(__path__, f"{__name__}.")
    if not module.ispkg
    for op in importlib.import_module(module.name).OPS
]
