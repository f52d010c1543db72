"""A package that was installed by hand, or came with another, must not be what makes the tests pass."""

import ast
import importlib.metadata
import re

from conftest import ROOT


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_every_package_that_a_test_imports_is_pinned():
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "tools" / "requirements.txt").read_text(), re.MULTILINE)
    names = {importlib.metadata.distribution(package).name for package in pinned}
    providers = importlib.metadata.packages_distributions()
    modules = {module for path in (ROOT / "tests" / "python").rglob("*.py") for module in imported_by(path)}
    assert {module for module in modules & providers.keys() if names.isdisjoint(providers[module])} == set()
