"""The `twinhull` command. The operators are in `shared_ops`."""

from importlib.metadata import version

__version__ = version("twinhull")
