"""Lets the tests run on a release of an engine that the plug-in does not list yet."""

import importlib
import importlib.metadata


def allow_installed_release(engine):
    """Make the plug-in accept the installed release, and return the version ranges that it had."""
    versions = importlib.import_module(f"dspark.{engine}").PLUGIN.versions
    listed = dict(versions)
    version = importlib.metadata.version(engine)
    versions.update(dict.fromkeys(versions, f">={version},<={version}"))
    return listed
