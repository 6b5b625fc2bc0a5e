"""Every rule, stated once. `check`, `repair`, `fail` and docs/rules.md all read this."""

from enum import Flag, auto
from functools import cache
from typing import Any, Literal

from attrs import define, evolve, field, frozen

from ..history import content, edits, pairs
from ..wire import Request
from . import steps
from .steps import Step, on_messages

Path = str | tuple[int, ...]
"""A dotted path, or the indexes of a message and of a block in it."""


class Tag(Flag):
    """What the rest of the library needs to know of a rule."""

    SWITCHING = auto()
    """To break it shows that the server refuses a cheap way of switching a tool off."""
    UNADOPTABLE = auto()
    """`from_request` refuses a request that breaks it, whatever its other tags say."""
    CONTENT = auto()
    """It is about what a block holds. A history from elsewhere is repaired as it is taken in."""
    FITTED = auto()
    """A `Conversation` sees to it as it builds each request, so its history may break it."""
    PREFILL = auto()
    """It is about a final assistant message, which a token or `compaction` allows."""
    UNFINISHED = auto()
    """It is about a reply that was cut off, which a token allows."""
    PAIRING = auto()
    """It is about one result for each client call, which async tools do not need."""
    CUT = auto()
    """To break it shows that the start of the history is gone."""
    WHOLE = auto()
    """It cannot be judged without the whole history, and the tools."""


@frozen
class Rule:
    """One rule of the API: how it is reported, how its error is recognised, and its repair."""

    name: str
    level: Literal["error", "disputed", "warning", "hidden"]
    """A disputed rule is a warning, or an error when `strict`. Only the API sees a hidden one."""
    evidence: str
    message: str
    api_words: str = ""
    repair: Step = dict
    repaired: str = ""
    """What `repair` does. Empty if the rule has no repair."""
    pattern: str = ""
    """Finds the rule in an error without its quotation marks, where `check` could not know."""
    tags: Tag = Tag(0)  # noqa: RUF009 (it is immutable)
    target: steps.Target | None = None
    """Reads from an error what the repair is to act on."""
    subjects: tuple[str, ...] = ()
    """What `target` has found. A rule that has them is the repair of one error."""

    def repair_on(self, platform: str | None, request: Request) -> Request:
        """Repair what `check` found. Only the limits on attachments depend on the platform."""
        needs_platform = self.repair is steps.fit_attachments
        return self.repair(request, platform) if needs_platform else self.repair(request)

    def apply(self, request: Request) -> Request:
        """Repair the request, acting on the subjects that an error named."""
        return self.repair(request, *self.subjects)

    def to_stored(self) -> list[str]:
        """Return the rule's name and subjects, from which `from_stored` makes it again."""
        return [self.name, *self.subjects]

    @staticmethod
    def from_stored(words: list[str]) -> "Rule":
        return evolve(RULES[words[0]], subjects=tuple(map(str, words[1:])))


@frozen
class Problem:
    """One fault of a request. The API refuses an error; a warning is disputed or wasteful."""

    rule: str
    severity: Literal["error", "warning"]
    path: str
    message: str
    api_words: str = field(default="", eq=False, repr=False)

    def __str__(self) -> str:
        return f"{self.path or 'request'}: {self.message} [{self.rule}]"


DOCS, RECORDED, REPORTED = "documentation", "recording", "bug reports"
_UNANSWERED = (
    "`tool_use` ids were found without `tool_result` blocks immediately after: {0}. Each "
    "`tool_use` block must have a corresponding `tool_result` block in the next message."
)
_BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."

pair_client_calls = on_messages(pairs.pair_client_calls)
_AS_KEPT = on_messages(edits.as_the_server_kept_it), "Left it out."
_NEW_IDS = on_messages(pairs.repair_ids), "Gave each call a valid id of its own."
_NO_ADVICE = steps.drop_stranded_advice, "Left out the advisor's blocks, keeping readable advice."
_NO_THINKING = on_messages(edits.leave_out_thinking), "Left out the thinking."
_RESULTS_PAIRED = pair_client_calls, "Put each result after its call, or else sent it as text."
_SERVER_PAIRED = on_messages(pairs.pair_server_calls), "Joined the pair, or left out its half."
_BY_BLOCK = on_messages(content.repair_blocks)
_FITTED = steps.fit_attachments, "Put a note in place of the fewest attachments, oldest first."
_EXTRA = "{0}: Extra inputs are not permitted"

# Repairs run in this order. `dict` changes nothing: the tidying after every repair sees to those.
# fmt: off
_RULES = (
    Rule("shape", "error", DOCS, "Expected {0}.", "Input should be {0}", tags=Tag.UNADOPTABLE),
    Rule("too-large", "error", DOCS, "The request is over the limit of {0}. Trim the history.",
         "Request exceeds the maximum size of {0}", tags=Tag.UNADOPTABLE | Tag.FITTED),
    Rule("too-long", "hidden", RECORDED,
         "The history does not fit. Shorten it with trim, or take back its last input with rewind.",
         pattern="prompt is too long|input is too long|context (window|limit|length)|"
         "too many total text bytes|request.too.large|request exceeds the maximum"),
    Rule("unknown-field", "warning", DOCS,
         "The field {0} is not known here. Unless the API has gained it, remove it."),
    Rule("unknown-model", "warning", DOCS,
         "{0} is not in the model table, so its rules are not checked. Describe it with "
         "register_model()."),
    Rule("advisor-pair", "error", DOCS, "{0} cannot advise {1}. {2}.",
         "'{0}' cannot be used as an advisor when the request model is '{1}'."),
    Rule("forced-choice-risk", "warning", f"{RECORDED}, against the {DOCS}",
         "{0} has refused a forced tool_choice with adaptive thinking. Use auto, or disable it."),
    Rule("advisor-cache-lost", "warning", DOCS,
         "clear_thinking loses the advisor's cache on every turn. Set its keep to all, or turn the "
         "advisor's caching off."),
    Rule("clear-tool-uses", "warning", DOCS,
         "clear_tool_uses is not fully compatible with advisor blocks. Use compaction, or trim."),
    Rule("text-after-call-risk", "warning", f"{RECORDED}, {REPORTED}",
         "Some models refuse text after the last tool call, {0}. It is safer before the calls."),
    Rule("parsed-output", "error", REPORTED,
         "parsed_output is added by the SDK and refused by the API. Remove the field.",
         "parsed_output: Extra inputs are not permitted", *_AS_KEPT, tags=Tag.CONTENT),
    Rule("lone-surrogate", "error", REPORTED,
         "The text holds half of a character, as if cut inside an emoji. Replace that half.",
         "The request body is not valid JSON: no low surrogate in string",
         steps.replace_surrogates, "Replaced it with U+FFFD.", "surrogate", tags=Tag.CONTENT),
    Rule("stray-field", "error", REPORTED, "The field {0} does not belong here. Remove it.", _EXTRA,
         on_messages(content.without_stray_fields), "Removed the field.", tags=Tag.CONTENT),
    Rule("refused-field", "hidden", REPORTED, "The API does not know a field that it names.", "",
         steps.leave_out_fields, "Removed the field that the error names.",
         "Extra inputs are not permitted", target=steps.at_fields),
    Rule("api-version", "error", DOCS,
         "API version {1} has no {0} here. Remove it, or send the version 2023-06-01.", _EXTRA,
         steps.fit_api_version, "Removed what this API version lacks."),
    Rule("call-input", "error", REPORTED, "The input of a call must be an object.",
         "Input should be a valid dictionary", _BY_BLOCK, "Made the input an object.",
         tags=Tag.UNADOPTABLE),
    Rule("call-name", "error", REPORTED, "The name is over 200 characters. Shorten it.",
         "String should have at most 200 characters", _BY_BLOCK, "Shortened the name.",
         tags=Tag.CONTENT),
    Rule("empty-error", "error", REPORTED, "The error result is empty. Give it some text.",
         "content cannot be empty if `is_error` is true", _BY_BLOCK, "Said that the tool failed.",
         tags=Tag.CONTENT),
    Rule("error-not-text", "error", REPORTED,
         "An error result may hold only text. Say that it failed in text, without is_error.",
         "all content must be type `text` if `is_error` is true",
         _BY_BLOCK, "Said in text that the tool failed, in place of is_error.",
         "if is_error is true", tags=Tag.CONTENT),
    Rule("unsigned-thinking", "error", REPORTED, "The thinking has no signature. Leave it out.",
         "thinking.signature: Field required", _BY_BLOCK, "Left it out.", tags=Tag.CONTENT),
    Rule("empty-compaction", "error", REPORTED, "The compaction block is empty. Leave it out.",
         "compaction.content: content cannot be empty", _BY_BLOCK, "Left it out.",
         tags=Tag.CONTENT),
    Rule("mixed-reference", "error", REPORTED,
         "A result with a tool_reference may hold nothing else. Put the rest after the results.",
         "Tool references cannot be mixed with other content",
         on_messages(pairs.separate_references), "Moved the rest after the results.",
         tags=Tag.CONTENT),
    Rule("media-type", "error", REPORTED,
         "The data is not bare base64 of {0}. Give the right media type, and no data URL.",
         "media_type: Input should be that of the data. The image was specified using the {0} "
         "media type, but the image appears to be a {1} image",
         steps.fit_attachments, "Corrected the source from its first bytes.",
         "image appears to be|media_type: Input should be", tags=Tag.CONTENT),
    Rule("unusable-image", "error", f"{DOCS}, {REPORTED}",
         "The image {0}. Convert it, or leave it out.",
         "image exceeds a maximum, image dimensions exceed max allowed size, or media_type: "
         "Input should be another. It {0}.",
         steps.fit_attachments, "Put a note in its place.", tags=Tag.CONTENT),
    Rule("many-images", "error", DOCS, "There are {0} images, and {1} are allowed. Leave some out.",
         "too many images: {0} > {1}", *_FITTED, tags=Tag.FITTED),
    Rule("large-among-many", "error", f"{DOCS}, {REPORTED}",
         "The image has a side of {0} pixels. Among {1} images, over 20, the limit is 2000.",
         "At least one of the image dimensions exceed max allowed size for many-image requests: "
         "2000 pixels", *_FITTED, tags=Tag.FITTED),
    Rule("heavy-attachments", "error", DOCS,
         "Its attachments put the request over the limit of {0}. Leave some out.",
         "Request exceeds the maximum size of {0}", *_FITTED, tags=Tag.FITTED),
    Rule("refused-attachment", "hidden", f"{RECORDED}, {REPORTED}",
         "An image or a PDF is damaged, has too many pages, or is too large here.", "",
         steps.leave_out_attachments, "Put a note in place of what the API refused.",
         r"could not process (the )?(image|pdf)|image (exceeds|dimensions)|pdf pages|pdf specified|"
         r"file format is invalid|invalid (image|base64)|unable to download",
         target=steps.at_attachments),
    Rule("stranded-citation", "error", REPORTED,
         "The text cites a source that is not in the history. Remove the citation.",
         "Could not find search result for citation index",
         steps.leave_out_stranded_citations, "Removed the citation, and kept the text.",
         tags=Tag.CONTENT | Tag.WHOLE),
    Rule("refused-citation", "hidden", REPORTED, "The server cannot follow a citation.", "",
         steps.leave_out_citations, "Removed the citations, and kept the text.",
         "for citation index|encrypted_index|in (document )?citation"),
    Rule("foreign-search", "hidden", REPORTED,
         "Search results can be read only by the account that paid for them.", "",
         steps.leave_out_searches, "Left out the web searches.", "Invalid encrypted_content"),
    Rule("empty-thinking", "hidden", REPORTED, "Some endpoints refuse thinking with no text.", "",
         steps.leave_out_empty_thinking, "Left out the empty thinking.", "must contain thinking"),
    Rule("foreign-thinking", "hidden", REPORTED, "Another provider made the thinking.", "",
         *_NO_THINKING, r"Invalid data in redacted_thinking|signature: Field required"),
    Rule("compaction-strategy", "error", REPORTED,
         "A compaction block needs the edit compact_20260112 in context_management. Add it.",
         "`compaction` blocks require a `compact_20260112` strategy in `context_management.edits`.",
         steps.add_compact_edit, "Added the edit.", tags=Tag.FITTED | Tag.WHOLE),
    Rule("container-missing", "error", f"{DOCS}, {REPORTED}",
         "Code is waiting for these results. Send the id of the last response's container.",
         "container_id is required when there are pending tool uses generated by code execution",
         steps.end_running_code, "Left out the code, and kept its calls with their results.",
         tags=Tag.WHOLE),
    Rule("expired-container", "hidden", DOCS, "The container has expired.", "",
         steps.leave_container, "Left off the container, whose files are gone.",
         r"container.{0,80}(expired|not found|no longer)|(expired|invalid) container",
         target=steps.at_the_container),
    Rule("no-advisor-here", "hidden", REPORTED,
         "This endpoint or organisation does not have the advisor tool.", "",
         steps.fail_over, "Left out the advisor, which this endpoint does not have.",
         r"advisor tool is not (available|supported|enabled)|(Input tag|unknown variant) advisor_2|"
         r"Unexpected value.{0,200}advisor-tool|tool type.{0,20}advisor_2"),
    Rule("before-fallback", "error", DOCS,
         "This {0} block belongs to the attempt that a fallback replaced. Leave it out.",
         "`{0}` blocks cannot come before the final `fallback` block", *_AS_KEPT),
    Rule("empty-message", "error", REPORTED, "The message is empty. Leave it out.",
         "all messages must have non-empty content except for the optional final assistant "
         "message", dict, "Left it out."),
    Rule("blank-message", "error", REPORTED, "The message holds only whitespace. Leave it out.",
         "text content blocks must contain non-whitespace text", dict, "Left it out."),
    Rule("trailing-thinking", "error", REPORTED,
         "The assistant message ends in thinking. Leave that block out.",
         "The final block in an assistant message cannot be `thinking`.", dict, "Left it out.",
         tags=Tag.UNFINISHED),
    Rule("system-placement", "error", DOCS,
         "This system message {0}. Put it after a user message and before the reply.",
         "this system message {0}", dict, "Moved the system message.", tags=Tag.WHOLE),
    Rule("system-while-open", "disputed", DOCS,
         "A system message follows the open server call {0}. Hold it until the result has arrived.",
         "a system message cannot be sent while the server tool use `{0}` is pending",
         dict, "Moved the system message."),
    Rule("misplaced-block", "error", DOCS,
         "A {0} block cannot be in a message of role {1}. Move it to a message of its own role.",
         "`{0}` blocks cannot be in `{1}` messages",
         on_messages(pairs.sort_by_role), "Moved it to a message of its role."),
    Rule("empty-text", "error", REPORTED,
         "The text block is empty. Leave it out.", "text content blocks must be non-empty",
         on_messages(edits.leave_out_empty_text), "Left it out."),
    Rule("advisor-definition", "error", f"{DOCS}, {REPORTED}", "The advisor's {0} {1}.", "{0} {1}",
         steps.repair_definition, "Corrected the advisor's definition."),
    Rule("duplicate-tool", "error", DOCS,
         "Two tools are named {0}. Rename or remove one.", "Tool names must be unique.",
         steps.repair_tools, "Corrected the tools."),
    Rule("all-deferred", "error", DOCS, "Every tool has defer_loading. Load at least one at once.",
         "At least one tool must have defer_loading=false. All tools cannot be deferred.",
         steps.repair_tools, "Corrected the tools."),
    Rule("deferred-cache", "error", DOCS,
         "A deferred tool cannot be a cache breakpoint. Remove its cache_control.",
         "Tools with defer_loading cannot use cache_control.",
         steps.repair_tools, "Corrected the tools."),
    Rule("system-unsupported", "error", RECORDED,
         "{0} takes no system messages. Put the text in system or in a user message.",
         "role 'system' is not supported on this model", steps.fold_system_messages,
         "Turned the system message into user text, and its tool changes into tools.",
         "tool_removal|tool_addition|mid-conversation-|role system|system message",
         tags=Tag.SWITCHING),
    Rule("id-pattern", "error", DOCS,
         "The id {0} does not match {1}. Rename the call and its result.",
         "String should match pattern '{1}'", *_NEW_IDS),
    Rule("duplicate-call-id", "error", REPORTED,
         "The id {0} is used twice in one assistant message. Give each call its own.",
         "`tool_use` ids must be unique", *_NEW_IDS),
    Rule("platform", "error", DOCS,
         "The advisor tool does not exist on {0}. Leave it and its blocks out, or give a "
         "Conversation an Advisor(model, client_side=True), which works on every platform.",
         "Input tag 'advisor_20260301' found using 'type' does not match any of the expected tags",
         steps.fail_over, "Left out the advisor. Readable advice stays as text.",
         tags=Tag.UNADOPTABLE | Tag.FITTED),
    Rule("max-uses", "disputed", DOCS,
         "A max_uses below 1 may be refused. To allow no consultation, leave the tool out.",
         "Input should be greater than or equal to 1",
         steps.drop_advisor, "Left out the advisor, which may not be used."),
    Rule("sticky-history", "disputed", f"{DOCS} (old and new disagree)",
         "The history holds advisor blocks, but the tool is not declared. Declare it, or leave out "
         "each call together with its result.",
         "`advisor_tool_result` blocks require the advisor tool to be declared in `tools`.",
         *_NO_ADVICE,
         r"advisor_tool_result|advisor_2\d+|server_tool_use|advisor.? (tool|block)",
         tags=Tag.SWITCHING | Tag.FITTED | Tag.WHOLE),
    Rule("open-call-without-tool", "error", DOCS,
         "The advisor call {0} is open, but the tool is not declared. Keep the tool until the "
         "result has arrived.",
         "The pending `server_tool_use` block {0} requires the advisor tool in `tools`.",
         *_NO_ADVICE, tags=Tag.FITTED | Tag.WHOLE),
    Rule("foreign-advice", "hidden", REPORTED,
         "Encrypted advice can be read only by the account that paid for it.", "",
         steps.drop_encrypted_advice, "Left out the advice that this account cannot decrypt.",
         "Advisor tool result content could not be processed"),
    Rule("bound-thinking", "error", DOCS,
         "This thinking was signed while the advisor was declared, and {0} binds it to tools. Keep "
         "the tool and append a tool_removal, or leave the thinking out.", _BOUND,
         *_NO_THINKING, "bound to a different conversation|Invalid signature in thinking",
         tags=Tag.FITTED | Tag.WHOLE),
    Rule("bound-thinking-risk", "disputed", DOCS,
         "This thinking was signed while the advisor was declared, and {0} may enforce that. Keep "
         "the tool and append a tool_removal, or leave the thinking out.", _BOUND, *_NO_THINKING,
         tags=Tag.FITTED | Tag.WHOLE),
    Rule("modified-thinking", "hidden", REPORTED,
         "The last turn's thinking must go back as it came, with all that stood between.", "",
         on_messages(edits.leave_out_last_thinking), "Left out the last turn's thinking.",
         "in the latest assistant message cannot be modified"),
    Rule("unanswered-call", "error", RECORDED,
         "The tool call {0} has no result in the next user message. Add one, or an error result.",
         _UNANSWERED,
         pair_client_calls, "Answered the call, with an error if its result is gone.",
         tags=Tag.UNFINISHED | Tag.PAIRING),
    Rule("orphan-result", "error", RECORDED,
         "The result for {0} has no call in the previous assistant message. Restore the call, or "
         "send the result as text.",
         "unexpected `tool_use_id` found in `tool_result` blocks: {0}. Each `tool_result` block "
         "must have a corresponding `tool_use` block in the previous message.", *_RESULTS_PAIRED,
         tags=Tag.PAIRING | Tag.CUT),
    Rule("duplicate-result", "error", REPORTED, "The call {0} has more than one result. Keep one.",
         "each tool_use must have a single result. Found multiple `tool_result` blocks with id: "
         "{0}", *_RESULTS_PAIRED, tags=Tag.PAIRING),
    Rule("results-first", "error", DOCS,
         "Other content comes before the result for {0}. Put the results first.", _UNANSWERED,
         *_RESULTS_PAIRED, tags=Tag.PAIRING),
    Rule("programmatic-result", "error", DOCS,
         "The result for {0} goes to running code, which takes only text. Send it as text.",
         "Results for programmatic tool calls may contain only text", *_RESULTS_PAIRED),
    Rule("open-server-call", "error", f"{DOCS}, {REPORTED}",
         "User content follows the {1} call {0} before its result. Hold the content until the "
         "result has arrived, or leave the call out.",
         "`{1}` tool use with id `{0}` was found without a corresponding `{1}_tool_result` block",
         *_SERVER_PAIRED),
    Rule("orphan-server-result", "error", REPORTED,
         "The result for {0} has no open call before it. Move any user content from between the "
         "two, or leave the result out.",
         "unexpected `tool_use_id` found in `{1}` blocks: {0}. Each `{1}` block must have a "
         "corresponding `server_tool_use` block before it.", *_SERVER_PAIRED,
         tags=Tag.CUT | Tag.WHOLE),
    Rule("text-after-call", "error", RECORDED,
         "This model refuses text after the last tool call, {0}. Move the text before the calls.",
         _UNANSWERED, on_messages(edits.text_before_calls), "Moved the text before the calls.",
         "tool_use ids were found without tool_result"),
    Rule("unresumable-call", "hidden", REPORTED,
         "The server does not take up a call that was left open.", "",
         on_messages(edits.leave_out_open_calls), "Left out the open server calls.",
         "was found without a corresponding"),
    Rule("unknown-reference", "error", REPORTED,
         "The history refers to the tool {0}, which is not declared. Declare it, or remove the "
         "reference.", "Tool reference '{0}' not found in available tools",
         steps.drop_references, "Left out the reference.", tags=Tag.FITTED | Tag.WHOLE),
    Rule("prefill", "error", RECORDED,
         "{0} takes no final assistant message, unless it resumes a pause. Add a user message.",
         "This model does not support assistant message prefill. The conversation must end with a "
         "user message.",
         steps.ask_to_continue, "Added a user message that asks the model to continue.",
         "does not support assistant message prefill", tags=Tag.FITTED | Tag.PREFILL),
    Rule("prefill-whitespace", "error", DOCS, "The prefill ends in whitespace. Strip it.",
         "final assistant content cannot end with trailing whitespace",
         steps.strip_prefill, "Stripped the whitespace.", tags=Tag.FITTED | Tag.PREFILL),
    Rule("forced-choice", "error", f"{DOCS}, {RECORDED}",
         "A forced tool_choice is refused {0}. Use auto, and ask for the tool in a user message.",
         "tool_choice may not force tool use {0}.", steps.auto_choice, "Set tool_choice to auto."),
    Rule("choice-without-tool", "error", DOCS,
         "tool_choice asks for {0}, which is not on offer. Offer it, or use auto.",
         "Tool '{0}' not found in provided tools", steps.auto_choice, "Set tool_choice to auto."),
    Rule("thinking-mode", "error", DOCS,
         "{0} does not take thinking of type {1}. Use another type, or none.",
         '"thinking.type.{1}" is not supported for this model.',
         steps.repair_thinking, "Set the nearest type of thinking that the model takes.",
         r"(thinking\.type\.\w+|adaptive thinking) is not supported",
         target=steps.at_thinking_types),
    Rule("cache-limit", "error", DOCS,
         "There are {0} cache breakpoints, and 4 are allowed. Remove the oldest.",
         "A maximum of 4 blocks with cache_control may be provided. Found {0}.",
         steps.fit_breakpoints, "Kept the newest breakpoints that fit.", tags=Tag.FITTED),
    Rule("cache-order", "error", DOCS,
         "A 1h cache breakpoint follows a 5m one. Put the 1h ones first.",
         "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block",
         steps.fit_breakpoints, "Kept the newest breakpoints that fit.", tags=Tag.FITTED),
    Rule("missing-beta", "error", DOCS, "This request needs the beta {0}. Add it to betas.",
         "Input tag '{1}' found using 'type' does not match any of the expected tags",
         steps.add_betas, "Added the beta.", tags=Tag.FITTED),
)
# fmt: on
RULES = {rule.name: rule for rule in _RULES}


@cache
def tagged(tags: Tag) -> frozenset[str]:
    """Return the names of the rules that have any of these `tags`."""
    return frozenset(rule.name for rule in _RULES if rule.tags & tags)


@define
class Findings:
    """Collects the problems of one request. If `strict`, a disputed rule counts as an error."""

    strict: bool
    problems: list[Problem] = field(factory=list)

    def add(self, name: str, path: Path, *subjects: Any) -> None:
        """Report that the rule `name` is broken at `path`. The `subjects` fill in its messages."""
        rule = RULES[name]
        if isinstance(path, tuple):
            path = "messages." + ".content.".join(map(str, path))
        refused = rule.level == "error" or (rule.level == "disputed" and self.strict)
        shown = [printable(str(subject)[:400]) for subject in subjects]
        message, words = rule.message.format(*shown), rule.api_words.format(*shown)
        self.problems.append(Problem(name, "error" if refused else "warning", path, message, words))


def printable(text: str) -> str:
    """Spell out control characters, so that the text is safe in a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
