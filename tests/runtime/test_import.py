"""What `import dspark` requires, loads and exports. Each test runs in a new process."""

import pytest
from cases import run_python

pytestmark = pytest.mark.version_dependent


def test_import_exports_all_names_without_loading_gluon():
    script = """if True:
        import sys, dspark
        assert all(hasattr(dspark, name) for name in dspark.__all__)
        print(dspark.oracle.Oracle.__name__, "triton.experimental.gluon" in sys.modules)
    """
    assert run_python("-c", script).strip() == "Oracle False"


def test_missing_private_symbols_break_only_hopper_kernels():
    script = """if True:
        import pytest, torch
        from triton.experimental.gluon.language.nvidia import hopper
        guards = torch._C._dynamo.guards
        del hopper.warpgroup_mma, guards.TensorGuards, guards._empty_strided_cuda
        import cases
        for op in cases.OP_DB:
            cases.make_case(op, "cpu")()
            cases.make_case(op, "cpu", 1, cases.FLASH).plan(cases.SMALL_TARGET)
        with pytest.raises(ImportError, match="warpgroup_mma"):
            cases.make_case("window_attention", "cpu", 1, cases.FLASH).plan(cases.H100)
        print("ok")
    """
    assert run_python("-c", script).strip() == "ok"
