"""The moves of a `Conversation`: what each one does, and when it is refused."""

import json
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import pytest
from anthropic import omit
from support.helpers import (
    BETA,
    BINDING,
    HAIKU,
    PLAIN,
    advice,
    assistant,
    call,
    conversation,
    holds,
    kinds,
    pair,
    request,
    response,
    result,
    roles,
    send,
    step,
    text,
    thinking,
    tool,
    use,
    user,
)

from advisor_fsm import (
    Budget,
    ConfigError,
    Conversation,
    InvalidInput,
    InvalidTransition,
    ProtocolError,
    StaleResponse,
    State,
    prompts,
)
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply


def in_flight(**settings):
    chat = conversation(**settings)
    send(chat)
    return chat


def refused(chat, error, cause, move, *arguments, **keywords):
    before = chat.to_dict()
    with pytest.raises(error, match=cause) as caught:
        getattr(chat, move)(*arguments, **keywords)
    assert chat.to_dict() == before
    assert (caught.value.state, caught.value.allowed) == (chat.state, chat.allowed)


def test_repeated_pauses_resume_unchanged_and_the_text_runs_across_them():
    chat = conversation()
    first = step(chat, "One. ", call(), stop="pause_turn")
    assert chat.state is State.PAUSED
    second = step(chat, advice(), "Two. ", stop="pause_turn")
    third = step(chat, "Three.")
    assert third["messages"][1:] == [assistant("One. ", call()), assistant(advice(), "Two. ")]
    assert first["tools"] == second["tools"] == third["tools"]
    assert (chat.state, chat.text, chat.stop_reason) == (State.IDLE, "One. Two. Three.", "end_turn")


@pytest.mark.parametrize(("model", "last_role"), [(PLAIN, "user"), (HAIKU, "assistant")])
def test_a_pause_of_text_alone_is_never_a_refused_prefill(model, last_role):
    chat = conversation(model)
    step(chat, "So far.", stop="pause_turn")
    assert roles(step(chat, " The rest."))[-1] == last_role
    assert chat.text == "So far. The rest."


def test_text_waits_for_an_open_call_and_results_go_in_the_order_of_their_calls():
    chat = conversation()
    step(chat, call(), use("a"), use("b"), stop="tool_use")
    chat.queue_user("Queued.")
    for pending in reversed(chat.pending_tool_calls):
        chat.add_tool_result(pending.id, pending.id.upper())
    chat.add_user("Added.")
    assert send(chat)["messages"][-1] == user(result("a", "A"), result("b", "B"))
    assert chat.state is State.AWAITING_ADVISOR
    chat.receive(response(advice(), "Done."))
    assert (chat.state, chat.text) == (State.READY, "Done.")
    assert [each["content"] for each in send(chat)["messages"][-2:]] == ["Queued.", "Added."]


@pytest.mark.parametrize(
    "stop", ["max_tokens", "model_context_window_exceeded", "end_turn", "server_timeout", "novel"]
)
def test_tools_run_at_no_other_stop_and_an_open_call_is_not_sent_back(stop, caplog):
    chat = conversation()
    with caplog.at_level(logging.INFO):
        step(chat, "Kept.", call(), use(), stop=stop)
    assert (chat.state, chat.pending_tool_calls, chat.stop_reason) == (State.IDLE, [], stop)
    assert chat.messages[-1] == assistant("Kept.")
    assert holds(chat.transcript, "toolu_1")
    assert "Left out" in caplog.text
    assert "Kept." not in caplog.text
    assert {record.name for record in caplog.records} == {"advisor_fsm"}


@pytest.mark.parametrize("stop", ["refusal", "schema_enforcement_failed"])
def test_a_discarded_response_still_counts_its_advice(stop):
    chat = conversation()
    step(chat, *pair(), "Unsafe.", use(), stop=stop)
    assert (chat.text, kinds(chat.messages), chat.usage.advisor_calls) == ("", ["text"], 1)


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        ([], []),
        ([""], []),
        ([" "], []),
        ([thinking()], []),
        (["", "A.", thinking()], [assistant("A.")]),
    ],
)
def test_what_the_api_will_not_take_back_is_left_out(content, kept):
    chat = conversation()
    step(chat, *content)
    assert chat.messages[1:] == kept


def test_unknown_blocks_and_fields_go_back_verbatim_but_parsed_output_does_not():
    odd = [{"type": "hologram", "depth": [1.5, None]}, text() | {"novel": True}]
    chat = conversation()
    step(chat, *odd, text("P.") | {"parsed_output": {"a": 1}})
    assert chat.messages[1] == assistant(*odd, "P.")


def test_a_fallback_drops_the_attempt_before_it():
    hop = {"type": "fallback", "from": {"model": BINDING}, "to": {"model": PLAIN}}
    early = [
        thinking("a"),
        "Early.",
        *pair(),
        call("srvtoolu_2"),
        use("a"),
        {"type": "connector_text"},
    ]
    chat = conversation(BINDING)
    step(chat, *early, hop, thinking("b"), use("b"), stop="tool_use")
    assert chat.messages[1] == assistant("Early.", *pair(), hop, thinking("b"), use("b"))
    assert [pending.id for pending in chat.pending_tool_calls] == ["b"]


def test_a_signed_compaction_replaces_the_history_and_an_unsigned_one_is_appended():
    summary = {"type": "compaction", "content": "Summary."}
    chat = conversation()
    step(chat, summary, stop="compaction")
    assert (chat.state, roles(step(chat, "A."))) == (State.PAUSED, ["user", "assistant"])
    chat.add_user("More.")
    send(chat, compaction={"type": "summarize"})
    chat.receive(response(summary | {"signature": "s"}, stop="compaction"))
    resumed = send(chat)
    assert resumed["messages"] == [assistant(summary | {"signature": "s"})]
    assert "compaction" not in resumed


def test_code_execution_keeps_its_container_and_takes_only_text():
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    chat = conversation(container={"skills": []})
    code = [call(name="code_execution"), use(caller=caller)]
    step(chat, *code, stop="tool_use", container={"id": "box"})
    refused(chat, InvalidInput, "must be text", "add_tool_result", "toolu_1", [{"type": "image"}])
    chat.add_tool_result("toolu_1", "42")
    assert send(chat)["container"] == {"skills": [], "id": "box"}
    chat.interrupt()
    assert chat.messages[1:] == [assistant(use()), user(result(content="42"))]


def test_an_mcp_call_is_open_until_its_result():
    chat = conversation(advisor=None)
    step(chat, {**call("mcptoolu_1", "echo"), "type": "mcp_tool_use"}, stop="pause_turn")
    chat.queue_user("Later.")
    sent = step(chat, {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": []})
    assert (roles(sent), "betas" in sent, chat.state) == (["user", "assistant"], False, State.READY)


def test_an_illegal_move_names_the_state_the_reason_and_the_way_on():
    with pytest.raises(InvalidTransition) as caught:
        in_flight().add_user("Too soon.")
    assert str(caught.value).startswith(
        "add_user is not allowed while a request is in flight. "
        "(state: AWAITING_RESPONSE; allowed moves: queue_user, receive, feed, fail, interrupt"
    )


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        ([text("")], "empty"),
        (None, "string or a list"),
        (["Hi."], "malformed"),
        ([result()], "add_tool_result"),
        ([{"type": "x", "v": object()}], "JSON"),
        ([{"type": "x", "v": float("nan")}], "JSON"),
        ([{"type": "x", "v": nested(5000)}], "nested"),
    ],
)
def test_bad_user_input_is_refused(content, cause):
    refused(conversation(), InvalidInput, cause, "add_user", content)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "Expected a response"),
        ({"type": "error"}, "fail"),
        (response() | {"content": "Hi."}, "not a list"),
        (response() | {"role": "user"}, "role"),
        (response(stop=None), "stop_reason"),
        (response({"type": "text"}), r"content\.0\.text"),
        (response(advice()), "no open call"),
        (response(use(), use()), "repeats"),
        (response(call("bad id")), "does not match"),
        (response(result()), "cannot hold"),
        (response(use(input=nested(5000))), "nested"),
        (response("A.", usage={"input_tokens": -1}), "token count"),
        (response("A.", usage={"iterations": [3]}), "usage"),
    ],
)
def test_a_malformed_response_is_refused(bad, cause):
    refused(in_flight(), ProtocolError, cause, "receive", bad)


def test_a_repeated_response_or_result_is_refused():
    chat, answer = in_flight(), response(use("a"), use("b"), stop="tool_use")
    chat.receive(answer)
    refused(chat, InvalidTransition, "not allowed", "receive", answer)
    chat.add_tool_result("a", "A")
    refused(chat, InvalidInput, "already", "add_tool_result", "a", "A")
    refused(chat, InvalidInput, r"not pending.*\['b'\]", "add_tool_result", "c", "C")
    chat.add_tool_result("b", "B")
    send(chat)
    refused(chat, ProtocolError, "received before", "receive", answer)


def test_a_late_response_cannot_pass_for_the_next_one():
    chat = in_flight()
    late = chat.request_token
    chat.interrupt()
    refused(chat, StaleResponse, "no longer", "receive", response("Late."), token=late)
    chat.add_user("Again.")
    send(chat)
    refused(chat, StaleResponse, "no longer", "receive", response("Late."), token=late)
    refused(chat, StaleResponse, "no longer", "fail", token=late)
    refused(chat, StaleResponse, "no longer", "feed", {"type": "message_stop"}, token=late)
    chat.receive(response("Fresh."), token=chat.request_token)
    assert chat.text == "Fresh."


def test_a_failed_request_is_sent_again_as_it_was():
    chat = conversation()
    step(chat, call(), stop="pause_turn")
    sent = send(chat)
    assert chat.fail(FakeAPIError(529, "Overloaded")) is False
    assert (chat.state, send(chat), chat.usage.unconfirmed_calls) == (State.PAUSED, sent, 0)


def test_foreign_advice_is_cured_once():
    chat = conversation()
    chat.receive(FakeAPI([Reply("consult", "say")], account="old").create(**send(chat)))
    chat.add_user("More.")
    with pytest.raises(FakeAPIError) as caught:
        FakeAPI().create(**send(chat))
    assert chat.fail(caught.value) is True
    FakeAPI().create(**send(chat))
    assert chat.fail(caught.value) is False


@pytest.mark.parametrize(
    "words",
    [
        "The block is bound to a different conversation",
        "in the latest assistant message cannot be modified",
    ],
)
def test_refused_thinking_is_cured(words):
    chat = conversation(BINDING)
    step(chat, thinking(), "A.")
    chat.add_user("More.")
    send(chat)
    assert chat.fail(FakeAPIError(400, words)) is True
    assert "thinking" not in kinds(send(chat))


def test_an_interrupt_answers_what_is_owed_and_keeps_what_was_given():
    chat = conversation()
    step(chat, call(), use("a"), use("b"), stop="tool_use")
    chat.add_tool_result("b", "B")
    chat.interrupt()
    stopped = result("a", prompts.INTERRUPTED, is_error=True)
    assert chat.messages[1:] == [assistant(use("a"), use("b")), user(stopped, result("b", "B"))]
    assert chat.state is State.IDLE


def test_rewind_goes_back_one_input_at_a_time_and_the_spend_stays():
    chat = conversation()
    step(chat, *pair(), use(), stop="tool_use")
    chat.add_tool_result("toolu_1", "Huge.")
    step(chat, "Done.")
    assert chat.rewind() == [result(content="Huge.")]
    assert [pending.id for pending in chat.pending_tool_calls] == ["toolu_1"]
    chat.interrupt()
    assert chat.rewind() == "Go."
    assert (chat.state, chat.messages, chat.usage.advisor_calls) == (State.IDLE, [], 1)
    assert holds(chat.transcript, "Huge.")
    refused(chat, InvalidTransition, "no input", "rewind")


def test_nothing_handed_in_or_out_can_change_the_conversation():
    tools, content, answer = [tool("read")], [text("Mine.")], response("Yours.")
    chat = conversation(tools=tools, prompt=content, metadata={"user_id": "u"})
    sent = send(chat)
    chat.receive(answer)
    before = chat.to_dict()
    tools[0]["name"] = content[0]["text"] = answer["content"][0]["text"] = "changed"
    for name in ("messages", "tools", "betas"):
        sent[name].clear()
    with pytest.raises(TypeError, match="deepcopy"):
        chat.messages[0]["content"].append(text())
    plain = deepcopy(chat.messages)
    plain[0]["content"][0]["text"] = "changed"
    assert (type(plain[0]), type(plain[0]["content"])) == (dict, list)
    assert chat.to_dict() == before


@pytest.mark.parametrize("clone", [copy, deepcopy, lambda chat: pickle.loads(pickle.dumps(chat))])
def test_a_copy_goes_its_own_way(clone):
    chat = in_flight()
    twin = clone(chat)
    twin.receive(response(*pair(), "A."))
    assert (twin.text, chat.state, chat.usage.advisor_calls) == ("A.", State.AWAITING_RESPONSE, 0)


def test_only_the_newest_breakpoints_are_sent():
    mark = {"cache_control": {"type": "ephemeral"}}
    chat = conversation(prompt=None, system=[text() | mark], **mark)
    for number in range(5):
        chat.add_user([text(str(number)) | mark])
        sent = json.loads(chat.next_request_bytes().body)
        chat.receive(response("A."))
    blocks = [each["content"][0] for each in sent["messages"]]
    assert [block["text"] for block in blocks if "cache_control" in block] == ["3", "4"]
    assert sent["cache_control"] == mark["cache_control"]


def test_an_override_lasts_for_one_request():
    chat = conversation()
    sent = send(chat, max_tokens=9, betas=["extra"], output_config={"effort": "low"})
    assert (sent["max_tokens"], set(sent["betas"])) == (9, {"extra", BETA})
    chat.fail()
    assert send(chat).keys() == {"model", "max_tokens", "tools", "betas", "messages"}


@pytest.mark.parametrize(
    ("settings", "overrides"),
    [
        ({}, {"tools": []}),
        ({}, {"system": "New."}),
        ({}, {"model": HAIKU}),
        ({}, {"extra_body": {"messages": []}}),
        ({}, {"thread": {"type": "create"}}),
        ({"model": BINDING}, {"tool_choice": {"type": "any"}}),
        ({"max_calls": 0}, {"tool_choice": {"type": "tool", "name": "advisor"}}),
    ],
)
def test_an_override_that_would_break_a_rule_is_refused(settings, overrides):
    refused(conversation(**settings), ConfigError, None, "next_request", **overrides)


def test_the_other_shapes_of_a_request():
    chat = conversation(
        metadata={"user_id": "u"}, extra_headers={"X-Team": "a"}, extra_body={"n": 1}
    )
    sent = copy(chat).next_request()
    body = {name: sent[name] for name in ("model", "max_tokens", "metadata", "tools", "messages")}
    counted = chat.count_tokens_request()
    assert FakeAPI().client().beta.messages.count_tokens(**counted).input_tokens > 0
    assert chat.state is State.READY
    assert copy(chat).next_batch_request("job") == {
        "requests": [{"custom_id": "job", "params": body | {"n": 1}}],
        "betas": [BETA],
        "extra_headers": {"X-Team": "a"},
    }
    encoded = chat.next_request_bytes()
    assert json.loads(encoded.body) == body | {"n": 1}
    assert (encoded.headers["anthropic-beta"], encoded.headers["x-team"]) == (BETA, "a")


def test_text_queued_from_other_threads_all_arrives_in_order():
    chat = conversation()
    with ThreadPoolExecutor(4) as pool:
        typing = [
            pool.submit(lambda t=t: [chat.queue_user(f"{t} {n}") for n in range(200)])
            for t in "abcd"
        ]
        while not all(each.done() for each in typing) or chat.can_send:
            if chat.can_send:
                step(chat, "A.")
    typed = [each["content"].split() for each in chat.messages[1:] if each["role"] == "user"]
    assert all([int(n) for who, n in typed if who == t] == list(range(200)) for t in "abcd")


def test_a_listener_hears_everything_and_cannot_break_a_move(caplog):
    heard = []
    chat = conversation(listener=heard.append)
    step(chat, *pair(), call("srvtoolu_2"), stop="pause_turn")
    chat.interrupt()
    assert [getattr(each, "move", None) or each.status for each in heard] == [
        "add_user",
        "next_request",
        "started",
        "advised",
        "started",
        "receive",
        "abandoned",
        "interrupt",
    ]
    chat.listener = lambda _: 1 / 0
    chat.add_user("More.")
    assert chat.can_send
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("model", "tail", "state"),
    [
        (PLAIN, [], State.READY),
        (HAIKU, [assistant("It is")], State.READY),
        (PLAIN, [assistant("Done.")], State.IDLE),
        (PLAIN, [assistant(call())], State.PAUSED),
        (PLAIN, [assistant(use())], State.TOOL_USE_PENDING),
        (PLAIN, [assistant(use(), use("b")), user(result("b"))], State.TOOL_USE_PENDING),
        (PLAIN, [assistant(call(), use()), user(result())], State.READY),
    ],
)
def test_an_adopted_history_has_its_state(model, tail, state):
    chat = Conversation.from_request(request(user("Go."), *tail, model=model))
    assert chat.state is state
    for pending in chat.pending_tool_calls:
        assert pending.id == "toolu_1"
        chat.add_tool_result(pending.id, "A")
    if chat.can_send:
        assert send(chat)["messages"][1:2] == tail[:1]


@pytest.mark.parametrize("budget", [Budget(2), Budget(max_cost="0.05")])
@pytest.mark.parametrize(("max_uses", "is_resumed"), [(2, True), (None, False)])
def test_an_adopted_pause_goes_on_with_the_same_tools_or_not_at_all(max_uses, is_resumed, budget):
    api, first = FakeAPI([Reply("say", "consult:open")]), conversation(max_uses=max_uses)
    first.receive(api.create(**(sent := send(first))))
    chat = Conversation.from_request(sent | {"messages": first.messages}, budget)
    api.create(**(resumed := send(chat)))
    assert ("server_tool_use" in kinds(resumed)) == is_resumed


def test_adoption_counts_consultations_and_refuses_a_broken_history():
    history = [user("Go."), assistant(*pair(), "A."), user("More.")]
    chat = Conversation.from_request(request(*history), Budget(1))
    assert (chat.usage.advisor_calls, chat.usage.unpriced_calls) == (1, 1)
    assert "advisor_tool_result" not in kinds(send(chat))
    with pytest.raises(InvalidInput, match=r"repair.*orphan-server-result"):
        Conversation.from_request(request(user("Go."), assistant(advice()), user("More.")))


def test_a_history_past_the_apis_limit_is_refused_until_it_is_trimmed():
    chat = Conversation.from_request(request(*[user("Go."), assistant("A.")] * 50_000))
    chat.add_user("One too many.")
    with pytest.raises(InvalidTransition, match="100,000 messages"):
        chat.next_request()
    chat.trim(max_messages=3)
    assert len(send(chat)["messages"]) == 3


def test_rewind_takes_held_text_first_unless_the_request_has_just_failed():
    chat = in_flight()
    chat.queue_user("Typed meanwhile.")
    twin = copy(chat)
    chat.receive(response("A."))
    assert (chat.rewind(), chat.text, chat.state) == ("Typed meanwhile.", "A.", State.IDLE)
    twin.fail(FakeAPIError(400, "Could not process image"))
    assert (twin.rewind(), holds(twin.messages, "Typed meanwhile.")) == ("Go.", True)


def test_an_overridden_beta_lasts_through_its_pause():
    chat = conversation()
    first = send(chat, betas=["extra"])
    chat.receive(response(call(), stop="pause_turn"))
    refused(chat, ConfigError, "same betas", "next_request", betas=["other"])
    assert step(chat, advice(), "A.")["betas"] == first["betas"]
    chat.add_user("More.")
    assert send(chat)["betas"] == [BETA]


def test_adoption_reads_tools_once_and_takes_the_sdks_placeholders():
    adopted = Conversation.from_request(
        request(user("Go."), tools=iter([tool("read")]), system=omit)
    )
    assert send(adopted)["tools"] == [tool("read")]
    assert "tools" not in send(conversation(tools=omit, advisor=None))


@pytest.mark.parametrize("odd", [[text("")], [thinking()]])
def test_a_step_in_a_chain_of_pauses_does_not_read_the_chain(odd, monkeypatch):
    chat = conversation(BINDING, max_total_cost=1000)
    chat.subagent(BINDING)
    monkeypatch.setattr("advisor_fsm.history.messages.History.last_run", pytest.fail)
    for number in range(5):
        step(chat, *pair(number), *odd, stop="pause_turn")
    assert kinds(send(chat))[1:] == ["server_tool_use", "advisor_tool_result"] * 5


def test_a_fault_in_an_override_is_not_called_cured():
    chat = conversation()
    chat.next_request(temperature=0.5)
    assert not chat.fail("temperature: Extra inputs are not permitted")
    assert "temperature" not in chat.next_request()


def test_only_an_error_about_a_move_lists_the_moves():
    chat = conversation()
    with pytest.raises(InvalidInput) as content:
        chat.add_user(" ")
    with pytest.raises(InvalidTransition) as move:
        chat.receive({})
    assert ["next_request" in str(each.value) for each in (content, move)] == [False, True]
    assert content.value.allowed == chat.allowed
