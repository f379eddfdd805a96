"""What all engine adapters share: each component of a drafter is patched whole, or not at all."""

from dspark.import_hook import exit_on_error_if_required
from dspark.patching import heads
from dspark.patching.compatibility import UnknownUpstreamError, import_owner, require_version
from dspark.patching.components import Report, apply_patches
from dspark.patching.envs import is_forced, require, require_device
from dspark.patching.patch import PatchTarget, RequiredComponentError, restore_originals

__all__ = [
    "PatchTarget",
    "Report",
    "RequiredComponentError",
    "UnknownUpstreamError",
    "apply_patches",
    "exit_on_error_if_required",
    "heads",
    "import_owner",
    "is_forced",
    "require",
    "require_device",
    "require_version",
    "restore_originals",
]
