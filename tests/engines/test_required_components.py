"""The errors of `DSPARK_REQUIRE` pass through the engine's plug-in loader and drafter loader."""

from unittest import mock

import pytest
from small_drafter import SMALL

from dspark.patching import RequiredComponentError


@pytest.mark.parametrize(
    ("value", "reason"), [("head", "found 0.1"), ("haed", "expected attention, head or all")]
)
def test_plugin_loader_exits_on_older_release_or_unknown_name(engine, monkeypatch, value, reason):
    monkeypatch.setenv("DSPARK_REQUIRE", value)
    version = mock.patch("importlib.metadata.version", return_value="0.1")
    with version, pytest.raises(SystemExit, match=reason):
        engine.load_plugins_again()


def test_drafter_loads_only_if_required_component_is_patched(engine, monkeypatch, log_lines):
    monkeypatch.setenv("DSPARK_REQUIRE", "attention")
    engine.load_plugins_again()
    engine.load_drafter(SMALL, False, "head")
    assert "attention: ours" in log_lines[0]
    with pytest.raises(RequiredComponentError, match=r"attention: stock \(switched off"):
        engine.load_drafter(SMALL, False, "all")
