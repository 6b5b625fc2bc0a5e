"""`check`: the judge of any Messages request, whoever built it."""

from collections.abc import Mapping
from typing import Any

from ..wire import At, Block, Message, Model, Params, blocks, models, values
from ..wire.blocks import ADVISOR, all_blocks, field, is_advisor_tool
from .catalog import Findings, Path, Problem, Tag, tagged
from .scan import WRONG_SHAPE, Contents, Scan

Survey = tuple[list[Problem], Scan | None]

ROLES = ("user", "assistant", "system")
_STAND_IN = {"type": "malformed"}
_LIST = (list, tuple)
_SHAPES: dict[str, tuple[Any, str]] = {
    "model": (str, "a model id"),
    "max_tokens": ((int, float), "a number"),
    "tools": (_LIST, "a list of tools"),
    "betas": (_LIST, "a list of strings"),
    "system": ((str, *_LIST), "a string or a list of text blocks"),
    "fallbacks": ((str, *_LIST), "a list of models, or 'default'"),
    "tool_choice": (dict, "an object"),
    "thinking": (dict, "an object"),
    "cache_control": (dict, "an object"),
}


def check(
    request: Any,
    strict: bool = False,
    *,
    platform: str | None = None,
    api_version: str | None = None,
) -> list[Problem]:
    """Find what the API would refuse in a request, and what is risky.

    Args:
        request: A Messages request, or a bare list of messages. Without a `betas` key, betas are
            not judged.
        strict: Whether the rules on which sources disagree are errors, rather than warnings.
        platform: Where the request will go. By default it is read from the model id.
        api_version: The header `anthropic-version`. By default it is read from `extra_headers`,
            and if it is not there, nothing is judged that depends on it.

    Returns:
        The problems. Malformed data is a problem too, and raises nothing.

    Raises:
        ConfigError: The platform is unknown.
    """
    return survey(request, platform, api_version, strict=strict)[0]


def errors_in(request: Any, platform: str | None = None) -> list[Problem]:
    """Find what the API would refuse under the strictest reading of its rules."""
    return [problem for problem in survey(request, platform)[0] if problem.severity == "error"]


def survey(
    request: Any, platform: str | None, api_version: str | None = None, *, strict: bool = True
) -> Survey:
    """Do the work of `check`, and also return the scan of the messages, if one was made."""
    found = Findings(strict)
    if isinstance(request, list | tuple):
        request = {"messages": request}
    if not isinstance(request, Mapping):
        found.add("shape", "", "a request, which is an object")
        return found.problems, None
    if api_version:
        request = {**request, "extra_headers": {"anthropic-version": api_version}}
    extra = request.get("extra_body")
    request = {**request, **extra} if isinstance(extra, dict) else request
    params = well_formed_params(values.given(request), found)
    platform = models.platform_of(params, platform)
    check_params(params, platform, found)
    messages, scan = params.get("messages"), None
    partial = blocks.continues_thread(params)
    if not isinstance(messages, list | tuple) or not (messages or partial):
        found.add("shape", "messages", "a list of one or more messages")
    elif len(messages) > blocks.MAX_MESSAGES:
        found.add("too-large", "messages", f"{blocks.MAX_MESSAGES:,} messages")
    else:
        scan = _scan(messages, params, found, partial)
        _check_ending(scan, found)
        _check_against_tools(scan, params, platform, found)
        _check_betas(scan, params, found)
        check_breakpoints(params, scan.contents.breakpoints, found)
        _check_against_params(scan, params, found)
        scan.contents.finish(scan.messages, params, platform, scan.size)
    waived = _waived(params) if found.problems else ()
    return [problem for problem in found.problems if problem.rule not in waived], scan


def check_settings(request: Params, platform: str | None) -> list[Problem]:
    """Find the problems of a request that has no messages yet."""
    found = Findings(strict=True)
    params = well_formed_params(request, found)
    check_params(params, models.platform_of(params, platform), found)
    check_choice(params, blocks.tool_names(params), found)
    check_breakpoints(params, [], found)
    Contents(found).finish([], params, models.platform_of(params, platform), 0)
    return found.problems


def _scan(messages: Any, params: Params, found: Findings, partial: bool) -> Scan:
    """Scan the messages. If one has the wrong shape, start again on a well-formed copy."""
    before = len(found.problems)
    try:
        scan = Scan(messages, models.executors_of(params), found, partial=partial)
        scan.run()
    except WRONG_SHAPE:
        del found.problems[before:]
        scan = Scan(well_formed(messages, found), scan.executors, found, partial=partial)
        scan.contents.is_plain = False
        scan.run()
    return scan


def _check_ending(scan: Scan, found: Findings) -> None:
    """Check a final assistant message, which is a prefill unless it resumes a paused turn."""
    if scan.last_role != "assistant":
        return
    final = list(all_blocks(scan.messages[scan.last_assistant_run :]))
    if any(blocks.resumes(block) or block["type"] == "tool_use" for block in final):
        return
    at = (len(scan.messages) - 1,)
    if refusing := [model for model in scan.executors if model.known and not model.prefill]:
        found.add("prefill", at, refusing[0].id)
    elif final and final[-1]["type"] == "text" and final[-1]["text"][-1:].isspace():
        found.add("prefill-whitespace", at)


def _check_against_params(scan: Scan, params: Params, found: Findings) -> None:
    """Check that the request has the compaction edit and the container that its history needs."""
    if "model" not in params or scan.partial:
        return
    may_compact = blocks.has_compact_edit(params) or "compaction" in params
    if scan.threshold_compaction and not may_compact:
        found.add("compaction-strategy", scan.threshold_compaction)
    if scan.open_calls and scan.last_role == "user":
        last_reply = all_blocks(scan.messages[max(scan.last_assistant_run, 0) :])
        is_waiting = any(b["type"] == "tool_use" and blocks.is_programmatic(b) for b in last_reply)
        if is_waiting and not blocks.container_of(params):
            found.add("container-missing", "container")


def _check_against_tools(scan: Scan, params: Params, platform: str, found: Findings) -> None:
    """Check the history and `tool_choice` against the tools, those added in messages too."""
    for (i, j), tool in scan.inline_tools:
        if is_advisor_tool(tool):
            path = f"messages.{i}.content.{j}.tool.definition"
            check_advisor(tool, path, params, platform, found)
    if scan.partial:
        return
    tools = [*params["tools"], *(tool for _, tool in scan.inline_tools)]
    names = blocks.tool_names(params, (tool for _, tool in scan.inline_tools))
    if names is not None:
        for at, name in scan.references:
            if name not in names:
                found.add("unknown-reference", at, name)
        names -= {name for name, offered in scan.offered.items() if not offered}
    check_choice(params, names, found)
    # A bare list of messages says nothing about tools.
    shows_tools = "model" in params or params["tools"] or "anthropic_version" in params
    if scan.first_advisor_block and shows_tools and not any(map(is_advisor_tool, tools)):
        _check_dropped_advisor(scan, scan.first_advisor_block, params, found)
    if scan.first_advisor_block and not models.PLATFORMS[platform]:
        found.add("platform", scan.first_advisor_block, platform)


def _check_dropped_advisor(scan: Scan, first: At, params: Params, found: Findings) -> None:
    """Report what breaks when the history has advisor blocks, but the tool is not declared."""
    found.add("sticky-history", first)
    for call_id, at in scan.open_calls.items():
        if blocks.is_advisor_call(scan.block_at(at)):
            found.add("open-call-without-tool", at, call_id)
    thinking = scan.first_thinking
    if not thinking or thinking[0] > scan.last_advisor_call:
        return
    behavior = field(params, "thinking", "block_binding", "prefix_mismatch_behavior")
    for model in scan.executors[:1]:
        if model.known and model.binds and behavior != "drop_block":
            certain = model.binds_thinking == "always" or behavior == "error"
            found.add("bound-thinking" if certain else "bound-thinking-risk", thinking, model.id)


def _check_betas(scan: Scan, params: Params, found: Findings) -> None:
    """Report each beta that the request needs and lacks, if it has a `betas` key at all."""
    if "betas" not in params:
        return
    betas = blocks.split_betas(",".join(params["betas"]))
    tools = [*params["tools"], *(tool for _, tool in scan.inline_tools)]
    has_advisor = scan.first_advisor_block or any(map(is_advisor_tool, tools))
    has_inline = scan.inline_tools or blocks.INLINE_TOOLS_BETA in betas
    needs = {
        (blocks.ADVISOR_BETA, blocks.ADVISOR_TYPE): has_advisor,
        (blocks.INLINE_TOOLS_BETA, "tool_definition"): scan.inline_tools,
        (blocks.TOOL_CHANGES_BETA, "tool_removal"): scan.has_tool_change and not has_inline,
        (blocks.BINDING_BETA, "block_binding"): field(params, "thinking", "block_binding"),
        (blocks.ON_DEMAND_BETA, "compaction"): scan.has_signed_summary or params.get("compaction"),
    }
    for (beta, feature), needed in needs.items():
        if needed and beta not in betas:
            found.add("missing-beta", "betas", beta, feature)


def _waived(params: Params) -> frozenset[str]:
    """Name the rules that the request's opt-in betas lift. A false alarm is worse than a miss."""
    tags = Tag.PAIRING if any(map(blocks.is_wait_tool, params["tools"])) else Tag(0)
    if blocks.token_of(params):
        return tagged(tags | Tag.PREFILL | Tag.UNFINISHED)
    return tagged(tags | Tag.PREFILL if "compaction" in params else tags)


def well_formed(messages: Any, found: Findings) -> list[Message]:
    """Return the messages as plain data, and report each malformed part.

    A stand-in takes the place of such a part, so that the paths of other problems still hold.
    """
    return [_message(each, f"messages.{index}", found) for index, each in enumerate(messages)]


def _message(message: Any, path: str, found: Findings) -> Message:
    message = values.as_data(message)
    if not isinstance(message, dict):
        found.add("shape", path, "a message, which is an object")
    elif message.get("role") not in ROLES:
        found.add("shape", f"{path}.role", "user, assistant or system")
    else:
        content = message.get("content", "" if message["role"] == "system" else None)
        if isinstance(content, str):
            return {**message, "content": str.__str__(content)}
        if isinstance(content, list | tuple):
            content = [_block(b, f"{path}.content.{at}", found) for at, b in enumerate(content)]
            return {**message, "content": content}
        found.add("shape", f"{path}.content", "a string or a list of blocks")
        return {**message, "content": [_STAND_IN]}
    return {"role": "system", "output_config": {}}


def _block(block: Any, path: str, found: Findings) -> Block:
    block = values.as_data(block)
    if isinstance(block, dict) and isinstance(block.get("content"), list | tuple):
        block = {**block, "content": [values.as_data(part) for part in block["content"]]}
    if fault := blocks.block_fault(block, any_input=True):
        found.add("shape", path + fault[0], fault[1])
        return _STAND_IN
    return dict(block)


def well_formed_params(request: Params, found: Findings) -> dict[str, Any]:
    """Report and leave out the malformed parameters. A malformed tool keeps its index."""
    params = dict(request)
    for name, (kinds, expected) in _SHAPES.items():
        if name in params and not isinstance(params[name], kinds):
            found.add("shape", name, expected)
            del params[name]
    if not all(isinstance(beta, str) for beta in params.get("betas", ())):
        found.add("shape", "betas", _SHAPES["betas"][1])
        del params["betas"]
    if isinstance(params.get("system"), _LIST):
        for index, block in enumerate(params["system"]):
            if not isinstance(field(values.as_data(block), "text"), str):
                found.add("shape", f"system.{index}", "a text block")
    tools = params["tools"] = [values.as_data(tool) for tool in params.get("tools", ())]
    for index, tool in enumerate(tools):
        if not isinstance(field(tool, "name") or field(tool, "type"), str):
            found.add("shape", f"tools.{index}", "a tool with a name")
            tools[index] = {}
    return params


def check_params(params: Params, platform: str, found: Findings) -> None:
    """Check the rules that need no messages: those on models, tools and a forced tool choice."""
    for model, thinking in models.thinking_of(params):
        if not model.known:
            found.add("unknown-model", "model", model.id)
        elif model.refuses_thinking(thinking):
            found.add("thinking-mode", "thinking.type", model.id, thinking)
    names = set()
    for index, tool in enumerate(params["tools"]):
        path = f"tools.{index}"
        if (name := tool.get("name")) and name in names:
            found.add("duplicate-tool", f"{path}.name", name)
        names.add(name or "")
        if tool.get("defer_loading") and tool.get("cache_control"):
            found.add("deferred-cache", f"{path}.cache_control")
        if is_advisor_tool(tool):
            check_advisor(tool, path, params, platform, found)
    if params["tools"] and all(tool.get("defer_loading") for tool in params["tools"]):
        found.add("all-deferred", "tools")
    if field(params, "tool_choice", "type") in ("any", "tool"):
        if why := why_no_force(params):
            found.add("forced-choice", "tool_choice", why)
        elif doubter := doubts_force(params):
            found.add("forced-choice-risk", "tool_choice", doubter)


def doubts_force(params: Params) -> str | None:
    """Name a model here that has been seen to refuse a forced tool with adaptive thinking."""
    adaptive = (model for model, thinking in models.thinking_of(params) if thinking == "adaptive")
    return next((model.id for model in adaptive if not model.forced_with_adaptive), None)


def why_no_force(params: Params) -> str | None:
    """Say why this request may not force a tool, or return None if it may."""
    kinds = [kind for _, kind in models.thinking_of(params)]
    if "enabled" in (field(params, "thinking", "type"), *kinds):
        return "with thinking of type enabled"
    known = (model for model in models.executors_of(params) if model.known)
    return next((f"on {model.id}" for model in known if not model.forced_choice), None)


def check_choice(params: Params, names: set[str] | None, found: Findings) -> None:
    """Check that `tool_choice` names a tool on offer.

    `names` are those tools, or None where the request does not show them all.
    """
    kind, name = field(params, "tool_choice", "type"), field(params, "tool_choice", "name")
    if not isinstance(name, str) and (kind == "tool" or name is not None):
        found.add("shape", "tool_choice.name", "a tool's name")
    elif kind == "tool" and names is not None and name not in names:
        found.add("choice-without-tool", "tool_choice.name", name)


def check_advisor(tool: Block, path: str, params: Params, platform: str, found: Findings) -> None:
    """Check an advisor tool's definition, and that it suits the platform, models and edits."""
    if not models.PLATFORMS[platform]:
        found.add("platform", path, platform)
    for name, fault in models.faults(tool):
        if name == "max_uses" and type(tool[name]) is int:
            found.add("max-uses", f"{path}.{name}")
        else:
            found.add("advisor-definition", f"{path}.{name}", name, fault)
    if isinstance(tool.get("model"), str):
        advisor = models.lookup(tool["model"])
        if not advisor.known:
            found.add("unknown-model", f"{path}.model", advisor.id)
        for executor in models.executors_of(params):
            if not models.accepts(executor, advisor):
                found.add("advisor-pair", f"{path}.model", advisor.id, executor.id, _fix(executor))
    edits = field(params, "context_management", "edits")
    for index, edit in enumerate(edits if isinstance(edits, _LIST) else ()):
        kind, at = field(edit, "type"), f"context_management.edits.{index}"
        if not isinstance(kind, str):
            continue
        if kind.startswith("clear_tool_uses"):
            found.add("clear-tool-uses", at)
        keeps_all = edit.get("keep") in ("all", {"type": "all"})
        if kind.startswith("clear_thinking") and tool.get("caching") and not keeps_all:
            found.add("advisor-cache-lost", at)


def _fix(executor: Model) -> str:
    """Say which advisors this executor accepts, or else which executor to use."""
    if accepted := models.advisors_for(executor.id):
        return f"Use one of: {', '.join(accepted)}"
    return f"It cannot use the {ADVISOR} tool: use claude-haiku-4-5, claude-sonnet-4-6 or newer"


def check_breakpoints(params: Params, in_messages: list[tuple[Path, Any]], found: Findings) -> None:
    """Check the number and the order of the cache breakpoints in the whole request."""
    breakpoints: list[tuple[Path, Any]] = []
    for name in ("tools", "system"):
        for index, block in enumerate(params[name] if isinstance(params.get(name), _LIST) else ()):
            if control := field(block, "cache_control"):
                breakpoints.append((f"{name}.{index}", control))
    breakpoints += in_messages
    if "cache_control" in params:
        breakpoints.append(("cache_control", params["cache_control"]))
    if len(breakpoints) > blocks.MAX_BREAKPOINTS:
        found.add("cache-limit", breakpoints[0][0], len(breakpoints))
    after_short = False
    for path, control in breakpoints:
        if field(control, "ttl") != "1h":
            after_short = True
        elif after_short:
            found.add("cache-order", path)
