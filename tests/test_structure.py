"""Imports have no cycle, and follow the layers that the manual documents."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATE = ROOT / "rust/distkern/src"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text("utf-8")


def expand_use_tree(tree):
    """The paths that a `use` tree names, as lists of names."""
    while inner := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        parts = ",".join(inner[1] + part.strip() for part in inner[2].split(",") if part.strip())
        tree = tree[: inner.start()] + parts.replace(",", ";") + tree[inner.end() :]
        tree = re.sub(r"([\w:]*)\{([^{}]*)\}", lambda m: m[0].replace(";", ","), tree)
    return [re.sub(r" as \w+", "", path).strip().split("::") for path in re.split("[;,]", tree)]


def parse_rust_imports(source):
    """For each module, the modules that define what it names. Re-exports are followed."""
    texts = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
        code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text("utf-8"))[0]
        texts[module] = re.sub(r"//.*", "", code)

    def list_uses(module):
        trees = re.findall(r"\buse ([^;]+);", texts[module])
        return [path for tree in trees for path in expand_use_tree(tree)]

    def resolve_module(module, path):
        for name in path:
            if name in ("crate", "super"):
                module = () if name == "crate" else module[:-1]
            elif (*module, name) in texts:
                module = (*module, name)
            else:
                exported = [
                    local for local in list_uses(module) if local[-1] == name and local != path
                ]
                return resolve_module(module, exported[0]) if exported else module
        return module

    def list_imported(module):
        inline = re.findall(r"(?<!\$)\b(?:crate|super)(?:::\w+)+\(", texts[module])
        paths = list_uses(module) + [path[:-1].split("::") for path in inline]
        local = (p for p in paths if p[0] in ("crate", "super") or (*module, p[0]) in texts)
        return {resolve_module(module, path) for path in local} - {module}

    return {module: list_imported(module) for module in texts}


def parse_python_imports(source):
    def iter_imported_files(file, node):
        base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        for alias in node.names:
            options = base / f"{alias.name}.py", base / alias.name / "__init__.py"
            options += base.with_suffix(".py"), base / "__init__.py"
            if alias.name != "_core":
                yield next(option for option in options if option.exists())

    def list_imported(file):
        nodes = ast.walk(ast.parse(file.read_text("utf-8")))
        relative = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.level)
        return {
            other
            for node in relative
            if node.module != "_core"
            for other in iter_imported_files(file, node)
        }

    return {file: list_imported(file) for file in source.rglob("*.py")}


@pytest.mark.parametrize(
    ("parse_imports", "source"),
    [
        (parse_rust_imports, "rust/distkern/src"),
        (parse_rust_imports, "rust/distkern-py/src"),
        (parse_python_imports, "python/distkern"),
    ],
)
def test_import_graph_is_acyclic(parse_imports, source):
    graph = parse_imports(ROOT / source)
    assert sum(map(len, graph.values())) > len(graph)
    TopologicalSorter(graph).prepare()


def read_layers():
    """Each top-level module's row in the manual's table, counted from the top."""
    section = ARCHITECTURE.split("\n## Layers\n")[1].split("| Outside the crate")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def test_crate_modules_import_only_lower_layers():
    graph = parse_rust_imports(CRATE)
    layers = read_layers()
    assert layers.keys() == {module[0] for module in graph if module}
    edges = {
        (module[0], other[0]) for module in graph if module for other in graph[module] if other
    }
    assert {(a, b) for a, b in edges if a != b and layers[a] >= layers[b]} == set()


def test_architecture_page_names_existing_files():
    paths = re.findall(r"`((?:\w+/)+\w+(?:\.rs|\.py)?)`", ARCHITECTURE)
    assert len(paths) > 30
    assert [
        path for path in paths if not (CRATE / path).exists() and not (ROOT / path).exists()
    ] == []
