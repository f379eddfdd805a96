"""The plug-in for vLLM, which finds `register` by its entry point. Importable without vLLM."""

import importlib

from dspark.patching.plugins import Plugin

PLUGIN = Plugin(
    __name__,
    engine="vLLM",
    versions=dict(attention=">=0.35,<0.37", head=">=0.35,<0.37"),
    module="vllm.v1.worker.gpu.spec_decode.dspark.speculator",
    class_name="DSparkSpeculator",
    method="load_model",
    get_tp_group=lambda: importlib.import_module("vllm.distributed").get_tp_group(),
    config_module="vllm.v1.worker.gpu.spec_decode.dspark.config",
)
register = PLUGIN.register
