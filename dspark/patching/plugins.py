"""What the plug-ins for vLLM and SGLang share."""

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton
from packaging.specifiers import SpecifierSet

from dspark.import_hook import exit_on_error_if_required, run_after_import
from dspark.patching.compatibility import UnknownUpstreamError, import_owner, require_version
from dspark.patching.components import apply_patches
from dspark.patching.dispatch import Timings
from dspark.patching.envs import get_required, is_forced
from dspark.patching.introspection import Function
from dspark.patching.patch import PatchTarget, install_patch, warn_once

TESTED_TRITON = ">=3.6,!=3.7.*,<3.10"


class Plugin(NamedTuple):
    """Passes each drafter to `get_targets` in each component's module of the package `adapter`.

    The component's module in `adapter.trials` then runs those targets in the start-up check.

    The engine calls `class_name.method` once the drafter is loaded, and before it sizes its cache
    or captures a graph. Only a process that loads a DSpark drafter imports `module`, so no other
    is changed.
    """

    adapter: str
    engine: str
    versions: dict[str, str]  # the releases that each component is tested with, as ">=A,<B"
    module: str
    class_name: str
    method: str
    get_tp_group: Callable[[], Any]  # returns the engine's `GroupCoordinator`
    config_module: str = ""  # imported, also by the API server, only to configure a DSpark drafter

    @exit_on_error_if_required()
    def register(self) -> None:
        if required := get_required(self.versions):
            # An older release may never reach the load hook, which could then report nothing.
            for component in sorted(required):
                self.require_version(component)
            _require_module(self.module)
        run_after_import(self.module, self._install_load_hook)
        if self.config_module:
            run_after_import(self.config_module, self._register_collector_hook)

    def require_version(self, component: str) -> None:
        """Raise for a release that is older than the tested ones. A newer one may pass."""
        require_version(self.engine.lower(), self.versions[component].partition(",")[0])

    def get_untested_versions(self, component: str) -> list[str]:
        engine_version = importlib.metadata.version(self.engine.lower())
        dependencies = (
            (self.engine, engine_version, self.versions[component]),
            ("Triton", triton.__version__, TESTED_TRITON),
        )
        return [
            f"{name} {version}"
            for name, version, tested in dependencies
            if not SpecifierSet(tested).contains(version, prereleases=True)
        ]

    def _register_collector_hook(self) -> None:
        importlib.import_module(f"{self.adapter}.metrics").register_collector_hook()

    def _install_load_hook(self) -> None:
        owner = import_owner(self.module, self.class_name)
        target = PatchTarget(owner, self.method, self._patch_after_load, wraps_original=True)
        install_patch(self.engine, "load hook", target)

    def _patch_after_load(
        self, original: Function, owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(owner, *args, **kwargs)
        components = {
            name: functools.partial(self._get_targets, name, owner) for name in self.versions
        }
        run_trial = functools.partial(self._run_trial, owner)
        apply_patches(
            self.engine, self.engine.lower(), components, False, self._get_group, run_trial
        )
        importlib.import_module("dspark.metrics.export").start_export()
        return result

    def _get_targets(self, component: str, owner: Any) -> Sequence[PatchTarget]:
        self.require_version(component)
        return importlib.import_module(f"{self.adapter}.{component}").get_targets(owner)

    def _run_trial(self, owner: Any, component: str, targets: Sequence[PatchTarget]) -> Timings:
        if untested := " and ".join(self.get_untested_versions(component)):
            warn_once(f"dspark is untested with {untested}, so it relies on its start-up check")
        elif is_forced(component):
            return []
        from dspark.patching.startup import run_startup_check  # other processes do not need it

        batch_sizes = importlib.import_module(f"{self.adapter}.trials").get_batch_sizes(owner)
        module = importlib.import_module(f"{self.adapter}.trials.{component}")
        open_trial = functools.partial(module.open_trial, owner, max(batch_sizes))
        version = importlib.metadata.version(self.engine.lower())
        return run_startup_check(self.engine, version, component, targets, open_trial, batch_sizes)

    def _get_group(self) -> Any:
        coordinator = self.get_tp_group()
        return coordinator.cpu_group if coordinator.world_size > 1 else None


def _require_module(module_name: str) -> None:
    """Look for the module's source. `find_spec(module_name)` would import its parent packages."""
    package, *parts = module_name.split(".")
    spec = importlib.util.find_spec(package)
    paths = [Path(root, *parts) for root in (spec and spec.submodule_search_locations) or ()]
    if not any(path.with_suffix(".py").exists() or path.is_dir() for path in paths):
        raise UnknownUpstreamError(f"module {module_name} is missing")


def get_class_name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"
