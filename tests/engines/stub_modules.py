"""Stubs for packages that an engine imports, but that a draft step never calls."""

import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class StubType(type):
    """A class with every attribute, which can be subclassed or used in an annotation.

    Its instances are false, so a call of a stubbed predicate returns false.
    """

    def __getattr__(cls, name):
        return make_stub(name)


def make_stub(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return StubType(name, (), {"__init__": lambda *_, **__: None, "__bool__": lambda _: False})


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType):
        module.__getattr__, module.__version__ = make_stub, "0"


def install_stubs(*packages):
    sys.meta_path.insert(0, StubFinder(packages))
