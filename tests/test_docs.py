"""The docs: their examples run, their links hold, and nothing in them is stale or missing."""

import inspect
import re

import generated
import httpx2
import pytest

import advisor_fsm
from advisor_fsm import Conversation, sdk, testing
from advisor_fsm.testing import FakeAPI, Reply
from advisor_fsm.wire import models

STALE = "Run `python tests/generated.py`."


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def helpful(request):
    last = request["messages"][-1]
    prompted = last["role"] == "user" and "tool_result" not in str(last["content"])
    calls = ["call"] * any("input_schema" in tool for tool in request.get("tools", ()))
    return Reply("think", "consult", "say", *calls) if prompted else Reply("say")


@pytest.mark.parametrize("page", [*filter(examples, generated.pages())], ids=lambda page: page.name)
def test_every_example_runs(page, monkeypatch, tmp_path):
    """A page's examples run in order, with each client's HTTP sent to the simulator."""
    api = FakeAPI(helpful)
    transport = api.transport()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
    monkeypatch.setattr(models, "MODELS", dict(models.MODELS))
    monkeypatch.setattr(
        httpx2.HTTPTransport, "handle_request", lambda _, r: transport.handle_request(r)
    )
    monkeypatch.setattr(
        httpx2.AsyncHTTPTransport,
        "handle_async_request",
        lambda _, r: transport.handle_async_request(r),
    )
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert api.refusals == []


def test_nothing_generated_is_stale():
    assert [
        path.name for path, text in generated.texts() if path.read_text("utf-8") != text
    ] == [], STALE
    for machine in generated.MACHINES:
        svg = (generated.ROOT / "diagrams" / f"{machine}.svg").read_text("utf-8")
        assert svg.endswith(generated.stamp(machine)), STALE


def test_the_reference_has_every_public_name():
    reference = (generated.ROOT / "docs" / "reference.md").read_text("utf-8")
    members = [name for name in dir(Conversation) if not name.startswith("_")]
    names = [*advisor_fsm.__all__, *sdk.__all__, *testing.__all__, *members]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []


def public_members():
    for module in (advisor_fsm, sdk, testing):
        for name in module.__all__:
            yield name, (value := getattr(module, name))
            for member, each in inspect.getmembers(value) if inspect.isclass(value) else ():
                is_ours = str(getattr(each, "__module__", "")).startswith("advisor_fsm")
                if member[0] != "_" and (
                    isinstance(each, property) or (is_ours and callable(each))
                ):
                    yield f"{name}.{member}", each


def test_every_public_member_explains_itself_and_its_arguments():
    records = (
        "Usage",
        "Problem",
        "Reading",
        "CounterExample",
        "ModelUsage",
        "Attempt",
        "Change",
        "EncodedRequest",
        "Tokens",
        "Event",
        "Listener",
    )  # Their fields speak for themselves.
    for name, value in public_members():
        assert value.__doc__ or name == "Listener", name  # An alias can have none.
        is_plain = inspect.isclass(value) and "__init__" not in vars(value)
        if callable(value) and not is_plain and name not in records and "State" not in name:
            arguments = set(inspect.signature(value).parameters) - {"self"}
            assert arguments <= set(re.findall(r"\w+", value.__doc__)), name


def test_every_link_between_pages_leads_somewhere():
    for page in (*generated.pages(), generated.ROOT / "CHANGELOG.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in ("", *anchors), (page.name, name, anchor)
