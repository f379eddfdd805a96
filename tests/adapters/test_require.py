"""`DSPARK_REQUIRE` stops an engine's start-up if a component that it lists stays stock."""

import contextlib
import importlib
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import dspark
from dspark import import_hook, patching, tokenspeed, trtllm
from dspark.patching import PatchTarget, RequiredComponentError, envs, ranks
from dspark.patching.plugins import Plugin

ENGINE_SOURCE = """
class Drafter:
    def load(self, cache="paged"): self.cache = cache
    def attention(self, num_tokens): return "stock"
    def head(self, num_tokens): return "stock"
"""
ADAPTER_SOURCE = """
from dspark.patching import PatchTarget, require

def replacement(drafter, num_tokens):
    if num_tokens == 0:
        return NotImplemented
    require(num_tokens < 10, f"num_tokens: expected under 10, got {num_tokens}")
    return "ours"

def get_targets(drafter):
    component = __name__.partition(".")[2]
    if component == "attention":
        require(drafter.cache == "paged", f"cache: expected paged, got {drafter.cache}")
    return [PatchTarget(drafter, component, replacement)]
"""
VERSIONS = dict(attention=">=1,<2", head=">=1,<2")
SINGLE_RANK = SimpleNamespace(world_size=1)
PLUGIN = Plugin(
    "toy_adapter", "Toy2", VERSIONS, "toy2.model", "Drafter", "load", lambda: SINGLE_RANK
)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A directory on `sys.path`, with version 1.0 of a toy engine and its adapter installed."""
    files = {
        "toy2/model.py": ENGINE_SOURCE,
        "toy2-1.0.dist-info/METADATA": "Name: toy2\nVersion: 1.0",
        "toy_adapter/attention.py": ADAPTER_SOURCE,
        "toy_adapter/head.py": ADAPTER_SOURCE,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("DSPARK_REQUIRE", "attention,head")
    monkeypatch.setenv("DSPARK_FORCE", "all")  # the toy adapter has no trials
    yield tmp_path
    patching.restore_originals(PLUGIN.engine)
    for name in [name for name in sys.modules if name.startswith(("toy2", "toy_adapter"))]:
        del sys.modules[name]


def start_engine(plugin=PLUGIN, **settings):
    with contextlib.suppress(Exception):  # as SGLang's plug-in loader does
        plugin.register()
    drafter = importlib.import_module("toy2.model").Drafter()
    drafter.load(**settings)
    return drafter


@pytest.mark.parametrize("value", ["attention,head", "all", " head "])
def test_engine_starts_if_required_components_are_patched(monkeypatch, value):
    monkeypatch.setenv("DSPARK_REQUIRE", value)
    drafter = start_engine()
    assert (drafter.attention(1), drafter.head(1)) == ("ours", "ours")


@pytest.mark.parametrize("value", ["head", ""])
def test_engine_starts_if_stock_component_is_not_required(monkeypatch, value):
    monkeypatch.setenv("DSPARK_REQUIRE", value)
    drafter = start_engine(cache="ring")
    assert (drafter.attention(1), drafter.head(1)) == ("stock", "ours")


def test_plugin_applies_version_range_of_each_component(monkeypatch):
    monkeypatch.setenv("DSPARK_REQUIRE", "attention")
    drafter = start_engine(PLUGIN._replace(versions=VERSIONS | dict(head=">=2,<3")))
    assert (drafter.attention(1), drafter.head(1)) == ("ours", "stock")


@pytest.mark.parametrize("value", ["attention,head", "all"])
def test_load_raises_with_reason_of_each_required_component(monkeypatch, value):
    monkeypatch.setenv("DSPARK_REQUIRE", value)
    monkeypatch.setenv("DSPARK_DISABLE", "head")
    with pytest.raises(RequiredComponentError) as error:
        start_engine(cache="ring")
    assert str(error.value) == (
        "DSPARK_REQUIRE: expected attention, head to be patched, got attention: stock (cache: "
        "expected paged, got ring); head: stock (switched off by DSPARK_DISABLE)"
    )


@pytest.mark.parametrize(
    ("path", "source", "reason"),
    [
        ("toy_adapter/head.py", "1 / 0", "ZeroDivisionError"),
        ("toy2/model.py", f"{ENGINE_SOURCE}del Drafter.head", "unknown version: .*is missing"),
    ],
    ids=["adapter-error", "changed-engine"],
)
def test_load_raises_if_check_of_required_component_fails(site, path, source, reason):
    (site / path).write_text(source)
    with pytest.raises(RequiredComponentError, match=rf"got head: stock \({reason}"):
        start_engine()


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (dict(versions=VERSIONS | dict(head=">=2,<3")), r"expected toy2>=2, found 1\.0"),
        (dict(module="toy2.moved"), "module toy2.moved is missing"),
        (dict(class_name="Renamed"), "toy2.model .* Renamed"),
        (dict(method="renamed"), "has no attribute 'renamed'"),
    ],
    ids=["version", "module", "class", "method"],
)
def test_engine_exits_if_load_hook_cannot_be_installed(field, reason):
    with pytest.raises(SystemExit, match=f"DSPARK_REQUIRE=attention,head.*{reason}"):
        start_engine(PLUGIN._replace(**field))


@pytest.mark.parametrize("name", ["haed", "slots"])
def test_register_exits_and_lists_components_for_unknown_name(monkeypatch, name):
    monkeypatch.setenv("DSPARK_REQUIRE", f"attention,{name}")
    with pytest.raises(SystemExit, match=f"expected attention, head or all, got '{name}'"):
        start_engine()


def test_unsupported_call_raises_only_until_replacement_has_run():
    drafter = start_engine()
    assert drafter.head(0) == "stock"  # an idle step is no fallback, and no run either
    with pytest.raises(RequiredComponentError, match=r"head: stock \(Drafter.head: num_tokens: "):
        drafter.head(10)
    assert (drafter.head(1), drafter.head(10)) == ("ours", "stock")


@pytest.mark.parametrize("adapter", [trtllm, tokenspeed], ids=["trtllm", "tokenspeed"])
def test_patch_exits_past_an_older_hook_that_catches_exceptions(monkeypatch, adapter):
    monkeypatch.setenv("DSPARK_DISABLE", "all")
    monkeypatch.setenv("DSPARK_REQUIRE", "slots")
    with pytest.raises(SystemExit, match=r"slots: stock \(switched off by DSPARK_DISABLE"):
        adapter.patch(strict=False)


def test_import_hook_exits_if_adapter_is_uninstalled():
    import_hook.watch("toy2.model", "toy_adapter.uninstalled")
    with pytest.raises(SystemExit, match=r"No module named 'toy_adapter\.uninstalled'"):
        importlib.import_module("toy2.model")


def test_failed_import_exits_only_if_a_component_is_required(monkeypatch):
    """An engine's plug-in loader would log an `Exception`, and start without dspark."""
    monkeypatch.setitem(sys.modules, "dspark.supported", None)
    monkeypatch.delenv("DSPARK_REQUIRE")
    with pytest.raises(ImportError, match=r"dspark\.supported"):
        runpy.run_path(dspark.__file__)
    monkeypatch.setenv("DSPARK_REQUIRE", "head")
    with pytest.raises(SystemExit, match=r"DSPARK_REQUIRE=head.*dspark\.supported"):
        runpy.run_path(dspark.__file__)


def test_every_rank_raises_if_one_requires_what_another_cannot_patch(monkeypatch):
    """Rank 0 can patch nothing and arrives first. Only rank 2 has `DSPARK_REQUIRE`."""
    store, rank_state = dist.HashStore(), threading.local()
    environ = SimpleNamespace(get=lambda name, default: getattr(rank_state, name, default))
    monkeypatch.setattr(envs, "os", SimpleNamespace(environ=environ))
    monkeypatch.setattr(ranks, "LOAD_TIMEOUT", timedelta(seconds=30))
    drafter_class = importlib.import_module("toy2.model").Drafter

    def start_rank(rank, variables):
        vars(rank_state).update(variables)
        if rank:
            store.wait(["dspark/1/0"], ranks.LOAD_TIMEOUT)
        target = PatchTarget(drafter_class(), "head", lambda drafter, num_tokens: "ours")
        group = dist.ProcessGroup(store, rank, 3)
        with pytest.raises(RequiredComponentError) as error:
            patching.apply_patches(
                "Toy2", "toy2", dict(head=lambda: [target]), False, lambda: group
            )
        return str(error.value).partition("head: stock ")[2]

    variables = dict(DSPARK_DISABLE="all"), {}, dict(DSPARK_REQUIRE="head")
    with ThreadPoolExecutor(3) as pool:
        reasons = list(pool.map(start_rank, range(3), variables))
    reason = "switched off by DSPARK_DISABLE"
    assert reasons == [f"({reason})", f"(rank 0: {reason})", f"(rank 0: {reason})"]


def test_load_raises_if_peer_rank_has_no_dspark(monkeypatch):
    monkeypatch.setattr(ranks, "LOAD_TIMEOUT", timedelta(seconds=0.01))
    group = SimpleNamespace(world_size=2, cpu_group=dist.ProcessGroup(dist.HashStore(), 0, 2))
    with pytest.raises(RequiredComponentError, match="rank 1: no answer from dspark"):
        start_engine(PLUGIN._replace(get_tp_group=lambda: group))
