"""The layout that docs/architecture.md describes, and the public API that docs/api.md lists."""

import ast
import graphlib
import importlib
import inspect
import re

import pytest

from train_utils.options import AdapterOptions, ClassOptions, ControlOptions
from train_utils.options.specs import specs_of

from .support import METHODS, ROOT, script

pytestmark = pytest.mark.quick

FILES = [module.replace(".", "/") + ".py" for module in METHODS.values()]
LIBRARY = {
    ".".join(path.relative_to(ROOT / "train_utils").with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "train_utils").rglob("*.py")
}
PRIVATE = [module for module in LIBRARY if module.endswith("_private")]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
IMPORTS = ast.parse(re.search(r"```python\n(.*?)```", API, re.DOTALL)[1]).body
PUBLIC = {(node.module, alias.name) for node in IMPORTS for alias in node.names}


def imports_of(module):
    for node in ast.walk(LIBRARY[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module.split(".")[: -node.level] + (node.module.split(".") if node.module else [])
            for alias in node.names:
                candidates = (
                    ".".join(base + tail) for tail in ([alias.name], [alias.name, "__init__"], [], ["__init__"])
                )
                yield next(name for name in candidates if name in LIBRARY)


def test_imports_point_down_the_diagram():
    diagram = re.search(r"```text\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)[1]
    rows = [re.split(r"\s{3,}", line)[0].split(", ") for line in diagram.splitlines()]
    depth = {name: index for index, row in enumerate(rows) for name in row}
    for module in LIBRARY.keys() - {"__init__"}:
        own = module.split(".")[0]
        for other in {name.split(".")[0] for name in imports_of(module)} - {own}:
            assert depth[other] > depth[own] or depth[other] == depth[own] == len(rows) - 1, (module, other)


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter({m: set(imports_of(m)) for m in LIBRARY}).static_order())) == len(
        LIBRARY
    )


def attributes():
    return [
        (module, node) for module, tree in LIBRARY.items() for node in ast.walk(tree) if isinstance(node, ast.Attribute)
    ]


def test_other_libraries_private_names_are_used_only_in_their_places():
    allowed = ("_replace", "_asdict", "_fields")  # A named tuple's, which are public.
    users = {
        module
        for module, node in attributes()
        if re.match("_[^_]", node.attr)
        and node.attr not in allowed
        and ast.unparse(node.value) not in ("self", "super()")
    }
    assert users == {*PRIVATE, "optimization.deepspeed_engine"}


def test_each_private_api_has_a_test():
    tests = (ROOT / "tests" / "test_private_apis.py").read_text()
    for name in (module.removeprefix("private.") for module in PRIVATE):
        functions = [node.name for node in LIBRARY[f"private.{name}"].body if isinstance(node, ast.FunctionDef)]
        assert [function for function in functions if f"{name}.{function}(" not in tests] == []


def test_no_part_reaches_through_two_others():
    parts = "run|updater|data|base|engine|loader|encodings|memory|budget|precision|metrics|state|opts|tokenizers"
    chains = {f"{module}: {ast.unparse(node)}" for module, node in attributes()}
    assert [chain for chain in chains if re.search(rf"\b(({parts})\.){{3}}\w+$", chain)] == []


def test_the_library_names_no_flag_that_one_script_declares():
    """Otherwise it would treat scripts differently, and a new one would be taken for an old one."""
    shared = {name for group in (AdapterOptions, ControlOptions, ClassOptions) for name in specs_of(group)}
    own = {name for method in METHODS for name in specs_of(script(method).Options) if "_" in name} - shared
    # These speak of particular scripts by design: the commands, the demos and the list of diffusers' flags.
    exempt = ("commands", "pocket", "options.diffusers_flags", "options.suggestions")
    found = set()
    for module, tree in LIBRARY.items():
        for node in ast.walk(tree):
            name = getattr(node, "attr", None) or getattr(node, "value", None)
            if isinstance(name, str) and name in own and not module.startswith(exempt):
                found.add((module, name))
    assert "control_from" in own and found == set()


@pytest.mark.parametrize("file", FILES)
def test_a_script_imports_only_documented_names(file):
    code = (ROOT / file).read_text()
    nodes = [node for node in ast.parse(code).body if isinstance(node, ast.ImportFrom) and "train_utils" in node.module]
    assert {(node.module, alias.name) for node in nodes for alias in node.names} <= PUBLIC


def test_the_api_page_lists_what_the_packages_export():
    packages = {name: importlib.import_module(name) for name in {module for module, _ in PUBLIC}}
    for name, package in packages.items():
        listed = {each for module, each in PUBLIC if module == name}
        assert listed == set(getattr(package, "__all__", listed)) and all(hasattr(package, each) for each in listed)
    exporting = {
        m.removesuffix("__init__").rstrip(".") for m, tree in LIBRARY.items() if "__all__" in ast.unparse(tree)
    }
    assert {f"train_utils.{name}".rstrip(".") for name in exporting} <= packages.keys()


def test_the_api_page_gives_the_real_parameters():
    """They are a promise, so renaming or reordering one must be noticed."""
    objects = {name: getattr(importlib.import_module(module), name) for module, name in PUBLIC}
    shown = re.findall(r"^(?:-|\|) `([\w.]+)\((.*?)\)`", API.replace(",\n  ", ", "), re.MULTILINE)
    assert len(shown) > 70
    for path, listed in shown:
        owner, _, member = path.partition(".")
        function = getattr(objects[owner], member) if member else objects[owner]
        real = [name for name in inspect.signature(function).parameters if name != "self"]
        assert real == re.findall(r"(?:^|, )\**(\w+)", re.sub(r"=(\(.*?\)|[^,]*)", "", listed)), path
    described = {path.split(".")[0] for path, _ in shown} | set(re.findall(r"[` ](\w+)[`.(]", API))
    assert objects.keys() <= described
