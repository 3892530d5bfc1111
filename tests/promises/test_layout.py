"""What lets a reader find things: a map in each package, and one meaning for each class's name."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import rollwright

ROOT = Path(rollwright.__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("*/**/__init__.py"))


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_packages_docstring_names_each_of_its_files(package):
    words = set(re.findall(r"\w+", ast.get_docstring(ast.parse((package / "__init__.py").read_text())) or ""))
    assert {path.stem for path in package.glob("*.py")} - {"__init__"} <= words


def test_no_two_classes_share_a_name():
    nodes = (node for path in ROOT.rglob("*.py") for node in ast.parse(path.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_architecture_page_names_only_files_that_exist():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    folder, missing = "", []
    for name in re.findall(r"`([\w/]+\.py)`", page):
        folder = name.rpartition("/")[0] or folder  # A bare name is in the folder of the one before it.
        if not (ROOT / folder / Path(name).name).exists():
            missing.append(name)
    assert missing == []
