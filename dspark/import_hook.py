"""Patch an engine as soon as it is imported.

`python -m dspark.autopatch` copies this file into site-packages, where every process of the
environment loads it at start-up. So it imports neither torch nor dspark until the engine appears.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType


@contextlib.contextmanager
def exit_on_error_if_required() -> Iterator[None]:
    """Turn an error into `SystemExit` if `DSPARK_REQUIRE` is set.

    SGLang's plug-in loader logs any `Exception` and continues, and so does `run_callback`, also in
    the copy of this file that an older dspark has left in site-packages.
    """
    try:
        yield
    except Exception as error:
        if not (value := os.environ.get("DSPARK_REQUIRE", "").strip(", ")):
            raise
        raise SystemExit(
            f"dspark stops this process (DSPARK_REQUIRE={value}): {type(error).__name__}: {error}"
        ) from error


class _PostImportFinder:
    def __init__(self, module_name: str, callback: Callable[[], object]) -> None:
        self.watched_module, self.callback = module_name, callback
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.watched_module or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            original = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                original(module)
                if module.__name__ == name:  # a loader may be shared with other modules
                    self.run_callback()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def run_callback(self) -> None:
        try:
            with exit_on_error_if_required():
                self.callback()
        except Exception as error:  # dspark may be broken or uninstalled, and the engine must start
            print(f"dspark failed to load after {self.watched_module}: {error!r}", file=sys.stderr)


def run_after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Run `callback` once `module_name` is imported, or now if it is.

    An error is only printed, unless `DSPARK_REQUIRE` is set. Only the first call for a module
    counts: a virtual environment may read a `.pth` file twice.
    """
    if not any(getattr(finder, "watched_module", None) == module_name for finder in sys.meta_path):
        sys.meta_path.insert(0, finder := _PostImportFinder(module_name, callback))
        if module_name in sys.modules:
            finder.run_callback()


def watch(module_name: str, adapter: str, **options: bool) -> None:
    """Call `adapter.patch` after the import of `module_name`. The `.pth` files store this call."""
    run_after_import(
        module_name, lambda: importlib.import_module(adapter).patch(strict=False, **options)
    )
