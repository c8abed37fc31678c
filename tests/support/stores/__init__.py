"""Each way of setting up a backend that the contract is tested on."""

import importlib
import pkgutil

from tests.support.stores.base import STORES

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

__all__ = ["STORES"]
