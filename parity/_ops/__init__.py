"""The ops under test. Each module here has a list `OPS`, and shares no logic with the product."""

import importlib
import pkgutil

from parity._op import Op

OPS: list[Op] = [
    op
    for module in pkgutil.iter_modules(__path__)
    for op in importlib.import_module(f"{__name__}.{module.name}").OPS
]
