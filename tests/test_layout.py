"""Imports follow the layers in docs/code.md, and test-only code stays out of the package."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "firmware_app"


def find_imports(path):
    return re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", path.read_text())


def read_layer_indices():
    """The row of the layout table in which each package or top-level module stands."""
    table = (ROOT / "docs/code.md").read_text().split("| In `firmware_app/`")[1].split("\n\n")[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {
        name: index
        for index, cell in enumerate(cells)
        for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)
    }


def test_no_import_points_to_a_higher_layer():
    layers = read_layer_indices()
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*.py")):
        own_name = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in find_imports(path):
            parts = module.split(".")
            # settings.py assembles the sections that each package defines.
            is_section = own_name == "settings" and parts[-1] == "settings"
            if parts[0] == "firmware_app" and parts[1:] and not is_section:
                assert layers[parts[1]] >= layers[own_name], f"{path} imports {module}"


def test_only_tests_and_benchmarks_import_testing_and_neither_imports_the_other():
    forbidden = {
        "firmware_app": {"testing", "tests", "benchmarks"},
        "testing": {"tests", "benchmarks"},
        "tests": {"benchmarks"},
        "benchmarks": {"tests"},
    }
    for directory, packages in forbidden.items():
        for path in (ROOT / directory).rglob("*.py"):
            assert not packages & {name.split(".")[0] for name in find_imports(path)}, path
