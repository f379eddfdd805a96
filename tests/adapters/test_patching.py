"""`apply_patches` on a toy engine."""

import functools
import sys
import types

import pytest
import torch
from adapter_harness import get_fallback_messages
from cases import run_python

import dspark
from dspark import import_hook, patching
from dspark.patching import PatchTarget

SOURCE = """
import torch

def scale(x): return x
def attend(x): return scale(x) and "stock"
def draft(x): return "stock"
def run_step(x): return attend(x), draft(x)

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.eps = torch.nn.Identity(), 1e-6
    def project(self, x, fast=False): return x
    def forward(self, x): return self.project(self.norm(x)) and "stock"
"""


@pytest.fixture
def engine(monkeypatch):
    module = types.ModuleType("toy.model")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "toy.model", module)
    monkeypatch.setattr("dspark.patching.components._last_status", {})
    yield module
    patching.restore_originals("Toy")


def replace_function(x):
    patching.require(x != -1, "x: expected a supported value, got -1")
    return NotImplemented if x == -2 else "ours"


def replace_forward(layer, x):
    return layer.eps and "ours"


def make_target(name, replacement=replace_function, **options):
    return PatchTarget(patching.import_owner("toy.model"), name, replacement, **options)


COMPONENTS = dict(attention=lambda: [make_target("attend")], head=lambda: [make_target("draft")])


def apply_patches(strict=False, **components):
    return patching.apply_patches("Toy", "toy", COMPONENTS | components, strict)


def patch_layer(layer, replacement=replace_forward):
    options = dict(bypassed=[(layer.norm, "forward")], variables=dict(layer=layer))
    return apply_patches(attention=lambda: [PatchTarget(layer, "forward", replacement, **options)])


def wrap_function(function):
    return functools.wraps(function)(lambda *args: function(*args) and "wrapped")


def test_apply_patches_is_idempotent_and_logs_one_line(engine, caplog):
    originals = dict(vars(engine))
    report = apply_patches()
    patched = dict(vars(engine))
    assert (apply_patches(), vars(engine)) == (report, patched)
    assert engine.run_step(1) == ("ours", "ours")
    (line,) = caplog.messages
    assert line.startswith("dspark in Toy [pid ") and line.endswith("attention: ours; head: ours")
    assert (patching.restore_originals("Toy"), vars(engine)) == (report.replaced, originals)


def test_apply_patches_changes_nothing_until_all_components_are_checked(engine):
    originals = dict(vars(engine))

    def get_head_targets():
        assert vars(engine) == originals
        return [make_target("draft")]

    assert apply_patches(strict=True, head=get_head_targets).ours == ("attention", "head")


def test_patch_falls_back_for_unsupported_call_and_logs_once(engine, caplog):
    apply_patches()
    assert [engine.attend(x) for x in (-1, 1, -1, -2)] == ["stock", "ours", "stock", "stock"]
    assert get_fallback_messages(caplog) == [
        "dspark falls back to the engine's attend: x: expected a supported value, got -1"
    ]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(start_pos=torch.zeros(2, 2).long()), ValueError, "start_pos: expected shape"),
        (dict(valid_len=torch.zeros(3).long()), ValueError, "valid_len: expected G = 2"),
        (dict(start_pos=torch.zeros(2)), TypeError, "start_pos: expected dtype"),
    ],
)
def test_patch_raises_invalid_op_argument(engine, caplog, changes, error, message):
    arguments = (
        dict(start_pos=torch.zeros(2).long(), valid_len=torch.zeros(2).long(), window_size=8)
        | changes
    )
    replacement = lambda x: dspark.ops.window_mask(**arguments)  # noqa: E731
    apply_patches(attention=lambda: [make_target("attend", replacement)])
    with pytest.raises(error, match=message):
        engine.attend(1)
    assert get_fallback_messages(caplog) == []


def test_patch_falls_back_for_size_beyond_op_limit(engine, caplog):
    replacement = lambda x: dspark.ops.window_mask(*torch.zeros(2, 2).long(), 4096)  # noqa: E731
    apply_patches(attention=lambda: [make_target("attend", replacement)])
    assert (
        engine.attend(1) == "stock"
        and "expected W from 1 to 1024" in get_fallback_messages(caplog)[0]
    )


def test_patch_falls_back_on_device_without_kernels(engine, caplog):
    apply_patches()
    assert engine.draft(torch.empty(1, device="meta")) == "stock"
    assert get_fallback_messages(caplog)[0].endswith("device: expected cuda, got meta")


@pytest.mark.parametrize("name", ["xpu", "mps"])
def test_require_device_rejects_other_accelerators(name):
    with pytest.raises(ValueError, match=f"device: expected cuda, got {name}"):
        patching.require_device(torch.device(name))


def test_apply_patches_skips_only_the_unknown_component(engine, caplog):
    head = lambda: [make_target("draft"), make_target("load")]  # noqa: E731
    with pytest.raises(patching.UnknownUpstreamError, match="head: load is missing"):
        apply_patches(strict=True, head=head)
    assert engine.run_step(1) == ("stock", "stock")
    assert apply_patches(head=head).ours == ("attention",)
    assert engine.run_step(1) == ("ours", "stock")
    (line,) = caplog.messages
    assert "head: stock (unknown version: load is missing)" in line


def test_apply_patches_skips_target_that_its_caller_does_not_call(engine):
    report = apply_patches(head=lambda: [make_target("draft", callers=[(engine, "attend")])])
    assert "draft is not called by attend" in report.left["head"]


def replace_forward_with_call(layer, x):
    return layer.project(x, fast=True)


def test_apply_patches_skips_replacement_whose_attribute_or_keyword_is_missing(engine):
    layer = engine.Layer()
    assert patch_layer(layer, replace_forward_with_call).left == {}
    layer = engine.Layer()
    del layer.eps
    assert "needs layer.eps, which is missing" in patch_layer(layer).left["attention"]
    exec("Layer.project = lambda self, x: x", vars(engine))
    reason = patch_layer(layer, replace_forward_with_call).left["attention"]
    assert "cannot call layer.project" in reason and "fast" in reason


OVERRIDES = dict(
    method=lambda engine, _: setattr(engine.Layer, "forward", wrap_function(engine.Layer.forward)),
    helper=lambda engine, _: setattr(engine.Layer, "project", wrap_function(engine.Layer.project)),
    instance=lambda _, layer: setattr(layer, "project", lambda x: x),
    hook=lambda _, layer: layer.norm.register_forward_hook(lambda *_: None),
    pre_hook=lambda _, layer: layer.norm.register_forward_pre_hook(lambda *_: None),
)


@pytest.mark.parametrize("override", OVERRIDES)
@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
def test_patch_yields_to_override_of_bypassed_code(engine, caplog, override, is_late):
    layer = engine.Layer()
    if is_late:
        assert patch_layer(layer).left == {} and layer(1) == "ours"
    OVERRIDES[override](engine, layer)
    if not is_late:
        patch_layer(layer)
    assert layer(1) == ("wrapped" if override == "method" else "stock")
    assert ("forward hook" if "hook" in override else f"overridden by {__name__}") in caplog.text


def test_patch_yields_to_override_of_global_helper(engine):
    engine.scale = lambda x: x
    assert apply_patches().left == dict(attention=f"toy.model.scale is overridden by {__name__}")


def test_patch_yields_to_subclass_from_another_package(engine):
    layer = type("Custom", (engine.Layer,), dict(project=lambda self, x: x))()
    assert "Custom.project is overridden" in patch_layer(layer).left["attention"]


def test_patch_stays_under_later_wrapper_until_restored(engine, caplog):
    apply_patches()
    engine.attend = wrap_function(patched := engine.attend)
    assert (engine.attend(1), patched(1), get_fallback_messages(caplog)) == ("wrapped", "ours", [])
    patching.restore_originals("Toy")
    assert (engine.attend(1), patched(1)) == ("wrapped", "stock")


def test_components_can_share_a_target(engine):
    wrapper = lambda original, x: f"({original(x)})"  # noqa: E731
    apply_patches(head=lambda: [make_target("attend", wrapper, wraps_original=True)])
    assert engine.attend(1) == "(ours)"


@pytest.mark.parametrize(
    ("value", "expected"),
    [("head", ("ours", "stock")), ("slots, attention", ("stock", "ours")), ("all", ("stock",) * 2)],
)
def test_dspark_disable_skips_listed_components(engine, monkeypatch, caplog, value, expected):
    monkeypatch.setenv("DSPARK_DISABLE", value)
    apply_patches(strict=True)
    assert engine.run_step(1) == expected
    assert caplog.text.count("DSPARK_DISABLE") == expected.count("stock")


@pytest.mark.parametrize("variable", ["DSPARK_DISABLE", "DSPARK_FORCE"])
def test_apply_patches_skips_all_for_misspelled_variable(engine, monkeypatch, caplog, variable):
    monkeypatch.setenv(variable, "haed")
    with pytest.raises(ValueError, match=f"{variable}: expected attention, slots, head or all"):
        apply_patches(strict=True)
    apply_patches()
    assert engine.run_step(1) == ("stock", "stock") and "got 'haed'" in caplog.text


def test_apply_patches_reports_component_error_without_raising(engine):
    report = apply_patches(attention=lambda: 1 / 0)
    assert report.left == dict(attention="ZeroDivisionError: division by zero")
    assert engine.run_step(1) == ("stock", "ours")


def test_apply_patches_skips_all_if_the_process_group_is_unavailable(engine):
    report = patching.apply_patches("Toy", "toy", COMPONENTS, get_group=lambda: {}["group"])
    assert report.left == dict.fromkeys(COMPONENTS, "KeyError: 'group'")


def test_apply_patches_skips_component_whose_module_fails_to_import(engine, tmp_path, monkeypatch):
    (tmp_path / "toy_heads.py").write_text("import toy_kernels")
    monkeypatch.syspath_prepend(tmp_path)
    report = apply_patches(strict=True, head=lambda: patching.import_owner("toy_heads"))
    assert report.ours == ("attention",) and "No module named 'toy_kernels'" in report.left["head"]


def test_patch_rebinds_function_imported_by_name(engine, monkeypatch):
    early, late = types.ModuleType("toy.early"), types.ModuleType("toy.late")
    for module in early, late:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    early.attend = engine.attend
    apply_patches()
    late.attend = engine.attend
    assert (early.attend(1), late.attend(1)) == ("ours", "ours")
    patching.restore_originals("Toy")
    assert early.attend is late.attend is engine.attend and engine.attend(1) == "stock"


def test_require_version_rejects_version_outside_specifier():
    patching.require_version("pytest", ">=8")
    with pytest.raises(patching.UnknownUpstreamError, match=f"<8, found {pytest.__version__}"):
        patching.require_version("pytest", "<8")


def test_patch_creates_no_cuda_context():
    script = """if True:
        import torch
        torch.cuda._lazy_init = None
        import dspark
        from bench.models import fake_engines
        with fake_engines.install_modules():
            print(dspark.trtllm.patch().left, torch.cuda.is_initialized())
    """
    assert run_python("-c", script).strip() == "{} False"


def test_run_after_import_runs_once_and_cannot_fail_the_import(tmp_path, monkeypatch, capsys):
    (tmp_path / "toy_engine.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    calls = []
    for _ in range(2):
        import_hook.run_after_import("pytest", lambda: calls.append("already imported"))
        import_hook.run_after_import(
            "toy_engine", lambda: calls.append(sys.modules["toy_engine"].ready)()
        )
    assert calls == ["already imported"]
    import toy_engine

    del sys.modules[toy_engine.__name__]
    assert calls == ["already imported", True]
    assert "dspark failed to load after toy_engine: TypeError" in capsys.readouterr().err
