"""The command `demo`: one conversation with the simulated API.

It shows the awkward cases: a pause, input typed during a consultation, a tool call beside an open
consultation, and a budget that runs out.
"""

from collections.abc import Callable, Iterator
from decimal import Decimal

from ..conversation import Conversation
from ..machine import Consultation, Listener, State, exchange
from ..spend import Budget, ledger
from ..testing import FakeAPI, Reply
from ..wire import Advisor, Block, Request, Tokens, blocks

PROMPTS = ("Build a worker pool with graceful shutdown.", "Add a test for it.")
INTERJECTION = "Use asyncio, please."
SCRIPT = (
    Reply("think", "say:Let me get advice on the design. ", "consult:open"),
    Reply("think", "say:I will read the code and ask once more.", "consult:open", "call:read_file"),
    Reply("say:The pool drains its queue before it stops."),
    Reply("consult", "say:It now runs on asyncio."),
    Reply("consult", "say:The test is in test_pool.py."),
)
_READ_FILE = {
    "name": "read_file",
    "description": "Return the text of one file.",
    "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}},
}


def conversation(listener: Listener | None = None) -> Conversation:
    """Create the demo's conversation, with one tool and a budget of two consultations."""
    return Conversation(
        model="claude-sonnet-5-6",
        max_tokens=4096,
        tools=[_READ_FILE],
        advisor=Advisor("claude-opus-5-6", max_uses=2, max_tokens=2048),
        budget=Budget(max_calls=2),
        listener=listener,
    )


def story(chat: Conversation) -> Iterator[Request]:
    """Play the user and the tools, and yield each request.

    The caller sends the request and gives the response to `chat` before it asks for the next.
    """
    typed = False
    for prompt in PROMPTS:
        chat.add_user(prompt)
        while chat.can_send:
            request = chat.next_request()
            if chat.state is State.AWAITING_ADVISOR and not typed:
                chat.queue_user(INTERJECTION)
                typed = True
            yield dict(request)
            for call in chat.pending_tool_calls:
                chat.add_tool_result(call.id, "class Pool: ...")


def run_demo(say: Callable[[str], object] = print) -> Conversation:
    """Run the demo, pass each line of its narration to `say`, and return the conversation."""

    def narrate(event: exchange.Event) -> None:
        if isinstance(event, Consultation):
            say(f"  {'advisor':<16} consultation {event.status}")
        elif event.move == "queue_user":
            say(f"  {event.move:<16} {INTERJECTION!r} is typed mid-consultation, and held")
        else:
            machine = "" if isinstance(event.dest, State) else "advisor "
            say(f"  {event.move:<16} {machine}{event.source} -> {event.dest}")

    api, chat = FakeAPI(SCRIPT, seed=0), conversation(narrate)
    say("The API is simulated in this process: no key, no network, and invented token counts.")
    say(f"{chat.model} is advised by claude-opus-5-6, with a budget of 2 consultations.\n")
    previous: Request = {"messages": []}
    for number, request in enumerate(story(chat), 1):
        for change in _request_changes(previous, request):
            say(f"    request {number}: {change}")
        previous = request
        for event in api.stream(**request):
            chat.feed(event)
        say(f"    stop_reason {chat.stop_reason}: {chat.text!r}\n")
    usage = chat.usage
    say(f"Requests refused by the simulator: {len(api.refusals)} of {len(api.requests)}")
    say(f"Consultations: {usage.advisor_calls}")
    say(f"True cost:  ${usage.cost:.4f} (the advisor's share is ${usage.advisor_cost:.4f})")
    say(f"Naive cost: ${sum(map(_naive_cost, api.responses)):.4f} (from the top-level usage alone)")
    return chat


def _request_changes(before: Request, after: Request) -> Iterator[str]:
    """Describe how a request differs from the one before: its tools, betas and new messages."""
    for name in ("tools", "betas"):
        if before.get(name) != after.get(name):
            values = (each["name"] if name == "tools" else each for each in after.get(name, ()))
            yield f"{name} = {', '.join(values)}"
    for message in after["messages"][len(before["messages"]) :]:
        shown = "text" if message["role"] == "user" else "type"
        kinds = (str(block.get(shown, block["type"])) for block in blocks.blocks_of(message))
        yield f"+ {message['role']}: {', '.join(kinds)}"


def _naive_cost(response: Block) -> Decimal:
    """Price a response by its top-level usage alone, which leaves out the advisor's tokens."""
    usage = response["usage"]
    tokens = Tokens(usage["input_tokens"], usage["output_tokens"])
    return ledger.price(response["model"], tokens) or Decimal(0)
