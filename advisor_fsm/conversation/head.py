"""The head of a request: its tools and system prompt, over which bound thinking is signed.

Every change of mind comes down to making what the model sees match what the host wants.
Where the executor takes system messages, the declared tools stay and the difference is appended.
Otherwise the head of the request is edited, and the history is made to fit it.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from ..history import edits
from ..history.cursor import Cursor
from ..machine.offer import Action, Offer
from ..wire import blocks
from ..wire.blocks import Block, Request, tool_change, without
from ..wire.frozen import freeze, given
from ..wire.models import can_advise
from .settings import Settings


@attrs.frozen
class Head:
    settings: Settings
    tools: tuple[Block, ...]
    system: Any
    advisor: Block | None = attrs.field(init=False, eq=False, repr=False)

    @advisor.default
    def _declared_advisor(self) -> Block | None:
        return blocks.advisor_in(self.tools)

    def request(self) -> Request:
        """All of the request but its messages."""
        own = {"system": self.system, "tools": list(self.tools) or None}
        return given({**self.settings.params, **own})


def wanted_tools(settings: Settings, offer: Offer) -> list[Block]:
    if settings.advisor and settings.advisor.client_side:
        # It stays whatever the budget, because the library answers the calls that cannot run.
        return [*settings.tools, freeze(settings.advisor.to_tool())]
    if not settings.advisor or offer.action is not Action.OFFER:
        return list(settings.tools)
    advisor = given(settings.advisor.to_tool() | {"max_uses": offer.max_uses})
    return [*settings.tools, freeze(advisor)]


def _key(tool: Block) -> str:
    return tool.get("name") or f"{tool['type']} {tool.get('mcp_server_name')}"


def _same(declared: Block, wanted: Block) -> bool:
    return given(without(declared, "defer_loading")) == given(without(wanted, "defer_loading"))


def by_appending(
    settings: Settings, wanted: Sequence[Block], head: Head, cursor: Cursor
) -> tuple[Head, list[Block]] | None:
    """The head and the tool changes to append, or None if only an edit can make the change."""
    wanted_by_key = {_key(tool): tool for tool in wanted}
    known = {_key(tool): tool for tool in head.tools} | cursor.inline_tools
    tools, changes = list(head.tools), []
    for key, tool in wanted_by_key.items():
        declared = known.get(key)
        if declared is None and "name" in tool:
            # A deferred tool that nothing has referred to is no edit.
            declared = freeze(without(tool, "cache_control") | {"defer_loading": True})
            tools.append(declared)
        elif declared is None or not _same(declared, tool):
            return None
        by_default = not declared.get("defer_loading") or bool(tool.get("defer_loading"))
        if not cursor.offered.get(key, by_default):
            changes.append(tool_change("tool_addition", key))
    for key, tool in known.items():
        if key in wanted_by_key:
            continue
        # A removed advisor is still declared, so the API still checks the pair.
        is_refused = blocks.is_advisor_tool(tool) and not can_advise(tool["model"], settings.params)
        if "name" not in tool or is_refused:
            return None
        if cursor.offered.get(key) is not False:
            changes += edits.removal_of(key)
    if edits.loadable(tools) != tools:
        return None
    return Head(settings, tuple(tools), settings.params.get("system")), changes


def by_editing(settings: Settings, wanted: Sequence[Block], head: Head | None, system: Any) -> Head:
    """The head with exactly the wanted tools, in their old order and spelling where possible."""
    declared = {_key(tool): tool for tool in head.tools} if head else {}
    if declared.keys() == set(map(_key, wanted)):
        by_key = {_key(tool): tool for tool in wanted}
        wanted = [t if given(t) == given(by_key[k]) else by_key[k] for k, t in declared.items()]
    return Head(settings, tuple(map(freeze, edits.loadable(wanted))), system)


def system_with_instructions(settings: Settings) -> Any:
    """For a model that takes no system messages, instructions join the system prompt."""
    system = settings.params.get("system")
    if not settings.instructions:
        return system
    return freeze([*blocks.as_blocks(system), *map(blocks.text_block, settings.instructions)])
