"""The installed package's version."""

from importlib.metadata import distributions

PACKAGE_VERSION = next((package.version for package in distributions(name="ctrserve")), "source")
