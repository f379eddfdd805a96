"""The entry points without their engines. `tests/engines` has the rest."""

import importlib

from cases import run_python

ENGINES = "vllm", "sglang"


def test_register_imports_nothing_and_leaves_cuda_uninitialized():
    script = f"""if True:
        import sys, torch, dspark.vllm, dspark.sglang
        before = set(sys.modules)
        dspark.vllm.register(), dspark.sglang.register()
        engines = sys.modules.keys() & {ENGINES}
        print(set(sys.modules) - before, engines, torch.cuda.is_initialized())
    """
    assert run_python("-c", script).strip() == "set() set() False"


def test_register_lets_engine_import_without_expected_class(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.stderr = sys.stdout\n"
    for engine in ENGINES:
        module = importlib.import_module(f"dspark.{engine}").register.__self__.module
        *packages, name = module.split(".")
        directory = tmp_path
        for package in packages:
            (directory := directory / package).mkdir()
            (directory / "__init__.py").touch()
        (directory / f"{name}.py").write_text("version = 2")
        script += f"import dspark.{engine}; dspark.{engine}.register()\n"
        script += f"from {module} import version; print(version)\n"
    lines = run_python("-c", script).strip().splitlines()
    assert [line[:21] for line in lines] == ["dspark failed to load", "2"] * len(ENGINES)
