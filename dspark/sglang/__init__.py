"""The plug-in for SGLang, which finds `register` by its entry point. Importable without SGLang."""

import importlib

from dspark.patching.plugins import Plugin

PLUGIN = Plugin(
    __name__,
    engine="SGLang",
    versions=dict(attention=">=1.0,<1.1", head=">=1.0,<1.1"),
    module="sglang.srt.speculative.dspark_components.dspark_draft",
    class_name="DraftBlockProposer",
    method="__init__",
    get_tp_group=lambda: (
        importlib.import_module("sglang.srt.runtime_context").get_parallel().tp_group
    ),
)
register = PLUGIN.register
