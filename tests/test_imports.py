"""No module of the package imports itself, by however long a way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import shapquad

ROOT = Path(shapquad.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(path):
    """The modules that a file imports, even inside functions or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_there_is_no_import_cycle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    TopologicalSorter(graph).prepare()  # raises a CycleError that lists the modules
