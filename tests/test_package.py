"""The package as a whole: its layout, its imports and what it keeps alive."""

import ast
import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

from support.helpers import conversation, step
from support.resources import TESTS

import advisor_fsm

PACKAGE = Path(advisor_fsm.__file__).parent
FLOORS = [
    "errors prompts signals",
    "wire",
    "history spend",
    "rules",
    "machine",
    "conversation governor",
    "sdk",
    "integrations testing",
    "diagrams",
    "cli",
]
EXTRAS = {
    "anthropic",
    "anyio",
    "httpx2",
    "hypothesis",
    "sqlalchemy",
    "starlette",
    "pydantic_ai",
    "langchain",
}


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules, file=sys.stderr)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_importing_loads_no_extra_and_no_price_table():
    heavy = {"anthropic", "httpx2", "hypothesis", "pytest", "genai_prices", "sqlalchemy", "anyio"}
    assert loaded_by("import advisor_fsm, advisor_fsm.testing") & heavy == set()


def test_the_demo_needs_no_extra():
    loaded = loaded_by("from advisor_fsm.cli import main; main(['demo'])")
    assert loaded & {"anthropic", "hypothesis", "pytest"} == set()


def imports():
    """Each module's folder, with the top-level name of something that it imports."""
    for path in PACKAGE.glob("*/**/*.py"):
        folders = path.relative_to(PACKAGE).parts[:-1]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not 0 < getattr(
                node, "level", 0
            ) <= len(folders):
                module = getattr(node, "module", None)
                for name in [module] if module else [alias.name for alias in node.names]:
                    yield folders[0], name.split(".")[0]


def test_the_folder_listing_is_the_architecture():
    listed = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("__", "py."))}
    assert listed == set(" ".join(FLOORS).split())


def test_imports_point_down():
    floor = {name: height for height, names in enumerate(FLOORS) for name in names.split()}
    assert [(a, b) for a, b in imports() if b in floor and floor[b] >= floor[a]] == []


def test_only_the_top_floors_import_an_extra():
    assert {folder for folder, name in imports() if name in EXTRAS} == {
        "sdk",
        "integrations",
        "testing",
    }


def test_the_judges_see_the_library_through_public_names_only():
    for path in (PACKAGE / "testing").rglob("*.py"):
        to_the_top = len(path.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == to_the_top:
                assert node.module is None, path.name
                assert {alias.name for alias in node.names} <= {*advisor_fsm.__all__}, path.name
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", (path.name, node.attr)


def test_no_test_file_imports_another_or_conftest():
    paths = list(TESTS.rglob("*.py"))
    forbidden = {"conftest", *(path.stem for path in paths if path.match("test_*.py"))}
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
                assert forbidden & set(".".join(names).split(".")) == set(), path


def test_the_folders_of_the_tests_are_those_of_the_package():
    others = {"support", "snapshots", "clients", "benchmarks"}
    for folder in (path.relative_to(TESTS) for path in TESTS.rglob("*") if path.is_dir()):
        if not any(part.startswith((".", "__pycache__")) for part in folder.parts):
            assert folder.parts[0] in others or (PACKAGE / folder).is_dir(), folder


def test_a_dropped_conversation_is_freed_without_the_collector():
    chat = conversation()
    step(chat, "A.")
    reference = weakref.ref(chat)
    gc.disable()
    try:
        del chat
        assert reference() is None
    finally:
        gc.enable()
