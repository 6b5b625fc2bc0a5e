import ast
import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

from helpers import conversation, step

import advisor_fsm

PACKAGE = Path(advisor_fsm.__file__).parent
FLOORS = [
    "advisor blocks errors formats frozen models prompts",
    """budget caching consultations cures edits history pairing pricing responses rules states
    stream trimming usage""",
    """adoption changes conversation core declaring facts flights inputs planner repairs settings
    offering remedies shapes snapshot turns""",
    "__init__ __main__ claude_code cli demo diagrams sdk testing",
]


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules, file=sys.stderr)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_importing_loads_no_extra_and_no_price_table():
    heavy = {"anthropic", "httpx2", "hypothesis", "pytest", "genai_prices"}
    assert loaded_by("import advisor_fsm, advisor_fsm.testing") & heavy == set()


def test_the_demo_needs_no_extra():
    loaded = loaded_by("from advisor_fsm.cli import main; main(['demo'])")
    assert loaded & {"anthropic", "hypothesis", "pytest"} == set()


def test_imports_point_down():
    floor = {name: height for height, names in enumerate(FLOORS) for name in names.split()}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.level == len(parts)
                and parts[0] != "testing"
            ):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert floor[name.split(".")[0]] <= floor[parts[0]], (parts, name)


def test_the_judges_see_the_library_through_public_names_only():
    for path in (PACKAGE / "testing").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert node.module is None, path.name
                assert {alias.name for alias in node.names} <= {*advisor_fsm.__all__}, path.name
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", (path.name, node.attr)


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
