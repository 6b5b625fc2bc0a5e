"""`check`: the judge of any Messages request, whoever built it."""

from collections.abc import Mapping
from typing import Any

from ..wire import blocks
from ..wire.blocks import Params, all_blocks, field, is_advisor_tool
from ..wire.frozen import given
from ..wire.models import PLATFORMS, executors_of, platform_of
from .catalog import Findings, Problem, Tag, tagged
from .contents import Contents
from .malformed import well_formed
from .messages import WRONG_SHAPE, Scan
from .params import check_advisor, check_breakpoints, check_choice, check_params, well_formed_params

_Survey = tuple[list[Problem], Scan | None]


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
    return survey(under_version(request, api_version), platform, strict=strict)[0]


def under_version(request: Any, api_version: str | None) -> Any:
    """The request as if it named this version, if one is given."""
    request = {"messages": request} if isinstance(request, list | tuple) else request
    if not api_version or not isinstance(request, Mapping):
        return request
    return {**request, "extra_headers": {"anthropic-version": api_version}}


def errors_in(request: Any, platform: str | None = None) -> list[Problem]:
    """What the API would refuse under the strictest reading."""
    return [problem for problem in survey(request, platform)[0] if problem.severity == "error"]


def survey(request: Any, platform: str | None, *, strict: bool = True) -> _Survey:
    """`check`, with the pass over the messages if one was made."""
    found = Findings(strict)
    if isinstance(request, list | tuple):
        request = {"messages": request}
    if not isinstance(request, Mapping):
        found.add("shape", "", "a request, which is an object")
        return found.problems, None
    extra = request.get("extra_body")
    request = {**request, **extra} if isinstance(extra, dict) else request
    params = well_formed_params(given(request), found)
    platform = platform_of(params, platform)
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
    """The problems of a request that has no messages yet."""
    found = Findings(strict=True)
    params = well_formed_params(request, found)
    check_params(params, platform_of(params, platform), found)
    check_choice(params, blocks.tool_names(params), found)
    check_breakpoints(params, [], found)
    Contents(found).finish([], params, platform_of(params, platform), 0)
    return found.problems


def _scan(messages: Any, params: Params, found: Findings, partial: bool) -> Scan:
    before = len(found.problems)
    try:
        scan = Scan(messages, executors_of(params), found, partial=partial)
        scan.run()
    except WRONG_SHAPE:
        del found.problems[before:]
        scan = Scan(well_formed(messages, found), scan.executors, found, partial=partial)
        scan.contents.is_plain = False
        scan.run()
    return scan


def _check_ending(scan: Scan, found: Findings) -> None:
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
    if "model" not in params or scan.partial:
        return
    if scan.threshold_compaction and not (
        blocks.has_compact_edit(params) or "compaction" in params
    ):
        found.add("compaction-strategy", scan.threshold_compaction)
    if scan.open_calls and scan.last_role == "user":
        last_reply = all_blocks(scan.messages[max(scan.last_assistant_run, 0) :])
        is_waiting = any(b["type"] == "tool_use" and blocks.is_programmatic(b) for b in last_reply)
        if is_waiting and not blocks.container_of(params):
            found.add("container-missing", "container")


def _check_against_tools(scan: Scan, params: Params, platform: str, found: Findings) -> None:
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
    if scan.first_advisor_block and not PLATFORMS[platform]:
        found.add("platform", scan.first_advisor_block, platform)


def _check_dropped_advisor(scan: Scan, first: blocks.At, params: Params, found: Findings) -> None:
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
    if "betas" not in params:
        return
    betas = blocks.split_betas(",".join(params["betas"]))
    tools = [*params["tools"], *(tool for _, tool in scan.inline_tools)]
    needs = {
        (blocks.ADVISOR_BETA, blocks.ADVISOR_TYPE): scan.first_advisor_block
        or any(map(is_advisor_tool, tools)),
        (blocks.INLINE_TOOLS_BETA, "tool_definition"): scan.inline_tools,
        (blocks.TOOL_CHANGES_BETA, "tool_removal"): scan.has_tool_change
        and not (scan.inline_tools or blocks.INLINE_TOOLS_BETA in betas),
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
