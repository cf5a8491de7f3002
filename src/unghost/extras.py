"""Importing a package that only an extra installs."""

import importlib
from types import ModuleType

from unghost.errors import MissingExtra


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(f"This needs {error.name or module}. Install unghost with the extra '{extra}'.") from None
