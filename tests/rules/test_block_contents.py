"""What a block or a parameter may hold, by `check` and `repair` and in a `Conversation`."""

import base64
import json

import pytest
from support.attachments import encoded, padded, pdf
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
    request,
    response,
    result,
    send,
    step,
    text,
    thinking,
    tool,
    use,
    user,
)
from support.resources import shared

from advisor_fsm import (
    ConfigError,
    Conversation,
    Governor,
    InvalidInput,
    RepairError,
    SnapshotError,
    check,
    repair,
)
from advisor_fsm.history import attachments
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply
from advisor_fsm.testing.proofs.judge import picture
from advisor_fsm.wire.values import freeze

GO = user("Go.")


def errors(sent, **options):
    return [each.rule for each in check(sent, True, **options) if each.severity == "error"]


def images_in(sent):
    return json.dumps(sent).count('"type": "image"')


def reported():
    fillings = {
        "@BIG_PNG@": padded(8_000_000)["source"]["data"],
        "@PDF_101@": pdf(101)["source"]["data"],
    }
    for path in sorted(shared("reported").glob("*.json")):
        saved = path.read_text("utf-8")
        for mark, filling in fillings.items():
            saved = saved.replace(mark, filling)
        yield path.stem, json.loads(saved)


def test_each_reported_fault_is_predicted_or_cured_with_nothing_lost():
    for name, case in reported():
        sent, is_refused = case["request"], case["api"] == "rejects"
        assert bool(errors(sent)) == (is_refused and case["visible_in_request"]), name
        if errors(sent):
            with pytest.raises(FakeAPIError):
                FakeAPI().create(**sent)
        if name == "prompt-too-long":
            with pytest.raises(RepairError, match=r"trim.*rewind"):
                repair(sent, case["api_error"])
        elif is_refused:
            mended = repair(sent, case["api_error"])
            assert (errors(mended.request), mended.uncured) == ([], None), name
            assert all(holds(mended.request, words) for words in case["must_keep"]), name
            assert images_in(mended.request) == (name == "image-wrong-media-type"), name


JPEG = b"\xff\xd8" + (b"\xff\xe1\xff\xff" + bytes(65533)) * 3 + b"\xff\xc0\0\x11\x08\0\x07\0\x09"
WEBP = b"RIFF\0\0\0\0WEBPVP8X\n\0\0\0\0\0\0\0\x08\0\0\x06\0\0"


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (JPEG + bytes(30), "jpeg"),
        (b"GIF89a\x09\0\x07\0" + bytes(30), "gif"),
        (WEBP + bytes(30), "webp"),
    ],
    ids=["jpeg", "gif", "webp"],
)
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_a_header_is_read_in_each_format_and_only_once(data, kind, encode, monkeypatch):
    image = {"type": "image", "source": {"type": "base64", "data": encode(data).decode()}}
    assert attachments.image_of(image) == (f"image/{kind}", 9, 7)
    monkeypatch.setattr(attachments, "_decoded", None)
    assert attachments.image_of(json.loads(json.dumps(image))).side == 9


@pytest.mark.parametrize(
    ("images", "model", "kept"),
    [
        ([picture(2001, 1)] * 20, PLAIN, 20),
        ([picture(2001, 1), *[picture()] * 30], PLAIN, 30),
        ([*[picture()] * 30, picture(2001, 1)], PLAIN, 30),
        ([picture(2001, 1)] * 22, PLAIN, 20),
        ([picture()] * 103, HAIKU, 100),
        ([picture()] * 601, PLAIN, 600),
    ],
)
def test_the_fewest_images_are_left_out(images, model, kept):
    assert images_in(repair(request(user(*images), model=model)).request) == kept


def test_each_platform_has_its_limits_and_all_of_a_request_counts():
    photo = {"model": PLAIN, "messages": [user(padded(4_500_000))]}
    assert (errors(photo), errors(photo, platform="vertex")) == ([], ["unusable-image"])
    album = {"model": PLAIN, "messages": [user(*[padded(3_000_000)] * 6)]}
    assert images_in(repair(album, platform="bedrock").request) == 5
    bulk = "x" * 2**25
    for sent in (
        request(GO, assistant(use(input={"a": bulk})), user(result())),
        request(GO, assistant(call(), advice(type="advisor_result", text=bulk), "A."), GO),
        request(GO, tools=[tool("read") | {"description": bulk}]),
    ):
        assert (errors(sent), errors(sent, platform="aws")) == ([], ["too-large"])


@pytest.mark.parametrize(
    "sent",
    [
        request({"role": "user", "content": "a\ud83c"}),
        request(GO, assistant(use(input={"a\ud83c": 1})), user(result())),
        request(GO, assistant(use()), user(result(content=[text("a\ud83c")]))),
        request(GO, assistant(thinking() | {"thinking": "\udc00"}, "A."), GO),
        request(GO, system="a\ud83c"),
        request(GO, tools=[tool("read") | {"description": "a\ud83c"}]),
    ],
)
def test_a_lone_surrogate_is_found_anywhere(sent):
    assert errors(sent) == ["lone-surrogate"]
    assert "\ufffd" in json.dumps(repair(sent).request, ensure_ascii=False)


def test_the_api_version_is_judged_only_where_it_is_known():
    sent = request(user(text() | {"citations": []}), temperature=0)
    assert errors(sent) == errors(sent, api_version="2023-06-01") == []
    assert errors(sent, api_version="2026-10-21") == ["api-version"]
    with pytest.raises(Exception, match="temperature: Extra inputs"):
        FakeAPI().client().messages.create(
            model=PLAIN, max_tokens=9, messages=[GO], extra_body={"temperature": 0}
        )
    assert conversation().next_request_bytes().headers["anthropic-version"] == "2026-10-21"
    with pytest.raises(ConfigError, match="no temperature"):
        conversation(temperature=0).next_request_bytes()
    older = conversation(temperature=0, extra_headers={"anthropic-version": "2023-06-01"})
    assert older.next_request_bytes().headers["anthropic-version"] == "2023-06-01"


@pytest.mark.parametrize(
    ("model", "kind", "mended"),
    [
        (HAIKU, "adaptive", {"type": "enabled", "budget_tokens": 2048}),
        ("claude-fable-5", "disabled", None),
        (PLAIN, "between_tools", {"type": "adaptive"}),
        ("claude-sonnet-5-5", "between_tools", {"type": "between_tools"}),
        (BINDING, "disabled", {"type": "disabled"}),
    ],
)
def test_each_model_gets_a_type_of_thinking_that_it_takes(model, kind, mended):
    sent = request(GO, model=model, max_tokens=4096, tools=[], thinking={"type": kind})
    assert repair(sent).request.get("thinking") == mended


def test_a_fallback_has_its_own_thinking():
    sent = request(GO, thinking={"type": "adaptive"}, fallbacks=[{"model": HAIKU}])
    mended = repair(sent).request
    assert (errors(sent), mended["thinking"]) == (["thinking-mode"], {"type": "adaptive"})
    assert mended["fallbacks"] == [{"model": HAIKU, "thinking": {"type": "disabled"}}]


CUT = encoded("image", "image/png", base64.b64decode(picture()["source"]["data"])[:36])
SEARCH = [
    call("srvtoolu_9", "web_search"),
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_9", "content": [{"url": "a"}]},
]
CITED = text("Cited.") | {"citations": [{"type": "web_search_result_location", "url": "a"}]}
HIDDEN = {
    "Could not process image": ([user(picture(), CUT, "Go.")], CUT["source"]["data"] + '"'),
    "messages.0.content.2.image.source.base64.data: The file format is invalid or unsupported": (
        [user(picture()), user("And.", picture(9))],
        picture(9)["source"]["data"],
    ),
    "image exceeds 1 MB maximum: 2000 bytes > 1000 bytes": (
        [user(picture(), padded(1500))],
        "AAAA" * 99,
    ),
    "A maximum of 100 PDF pages may be provided.": (
        [user(picture(), pdf(60, 1), pdf(60))],
        pdf(60, 1)["source"]["data"],
    ),
    "messages.1.content.0.text.novel: Extra inputs are not permitted": (
        [user(picture()), assistant(text() | {"novel": 1}), GO],
        "novel",
    ),
    "each thinking block must contain thinking": (
        [user(picture()), assistant(thinking("empty") | {"thinking": ""}, "A."), GO],
        "empty",
    ),
    "Invalid `data` in `redacted_thinking` block": (
        [user(picture()), assistant({"type": "redacted_thinking", "data": "other"}, "A."), GO],
        "other",
    ),
    "Invalid `encrypted_content` in `search_result` block": (
        [user(picture()), assistant(*SEARCH, CITED), GO],
        "web_search",
    ),
    "tools[1]: unknown variant `advisor_20260301`": ([user(picture())], "advisor"),
    "the advisor tool is not available": (
        [user(picture()), assistant(call(), advice(), "A.", call("srvtoolu_2"))],
        "advisor_",
    ),
    "Container container_1 has expired.": ([user(picture())], "container_1"),
    "temperature: Extra inputs are not permitted": ([user(picture())], "temperature"),
    "tools.0.custom.novel: Extra inputs are not permitted": ([user(picture())], "novel"),
}
WORDINGS = [
    lambda words: FakeAPIError(400, words),
    lambda words: words.replace("`", ""),
    lambda words: {"error": {"message": "Provider error", "metadata": {"raw": json.dumps(words)}}},
]


@pytest.mark.parametrize("reword", WORDINGS)
@pytest.mark.parametrize("words", HIDDEN)
def test_what_only_the_error_shows_is_cured_by_every_way_in_and_stays_cured(words, reword):
    (messages, culprit), error = HIDDEN[words], reword(words)
    sent = request(*messages, container="container_1", temperature=0, betas=[BETA])
    if words.startswith("tools.0"):
        sent["tools"][0] |= {"novel": 1}
    send(chat := Conversation.from_request(sent))
    first = (governor := Governor()).start(sent)
    assert (chat.fail(error), first.fail(error)) == (True, True)
    second = governor.start(sent, first)
    second.receive(response("Done.", more := use("toolu_5"), stop="tool_use"))
    later = [*messages, assistant("Done.", more), user(result("toolu_5"))]
    cured = [repair(sent, error).request, step(chat, "Done."), second.request]
    chat.add_user("More.")
    for each in (*cured, send(chat), governor.start(sent | {"messages": later}).request):
        assert (culprit in json.dumps(each), errors(each)) == (False, [])
        assert holds(each, picture()["source"]["data"])


@pytest.mark.parametrize("words", ["inference_geo: Extra inputs are not permitted", "Novel."])
def test_an_error_that_is_not_cured_says_so(words):
    with pytest.raises(RepairError, match="not cured"):
        repair(request(GO, inference_geo="us"), words)
    assert "not cured" in repair(request(user(result()), inference_geo="us"), words).uncured


def test_a_conversation_corrects_what_it_can_and_refuses_what_it_cannot():
    as_url = picture()
    as_url["source"]["data"] = "data:image/png;base64," + as_url["source"]["data"]
    chat = conversation(prompt=[picture(label="image/jpg"), as_url, text() | {"index": 0}])
    odd = [{"type": "compaction", "content": ""}, {"type": "thinking", "thinking": "Unsigned."}]
    step(chat, *odd, use(name="n" * 201), stop="tool_use")
    reference = {"type": "tool_reference", "tool_name": "read"}
    for content in (
        [picture(8001, 1)],
        [encoded("image", "image/png", b"II*\0")],
        [reference, text()],
    ):
        with pytest.raises(InvalidInput, match=r"8001 by 1|image/tiff|nothing else"):
            chat.add_tool_result("toolu_1", content)
    chat.add_tool_result("toolu_1", [picture()], is_error=True)
    assert (images_in(sent := send(chat)), holds(sent, "The tool failed")) == (3, True)
    assert holds(chat.transcript, "n" * 201)


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_a_later_image_outlaws_an_earlier_one_and_never_itself(model):
    api, chat = FakeAPI(lambda _: Reply("think", "say")), conversation(model, prompt=None)
    for image in (picture(2001, 1), *[picture()] * 22, picture(2002, 1)):
        chat.add_user([image])
        chat.receive(api.create(**chat.next_request()))
        assert holds(api.requests[-1]["messages"][-1], image["source"]["data"])
    assert [images_in(each) for each in api.requests[19:]] == [20, 20, 21, 22, 20]
    assert images_in(chat.transcript) == 24


def test_no_lone_surrogate_gets_into_a_conversation():
    def read():
        raise OSError("No file a\udc80.")

    chat = conversation()
    document = {"type": "document", "source": {"type": "text", "data": "\ud83c"}}
    for move, content in (
        ("add_instruction", "\ud83c"),
        ("replace_history", "\ud83c"),
        ("add_user", [document]),
    ):
        with pytest.raises(InvalidInput, match="surrogate"):
            getattr(chat, move)(content)
    with pytest.raises(ConfigError, match="half of a character"):
        conversation(system="\ud83c")
    assert run(chat, FakeAPI([Reply("call")]).client(), {"read": read})


def test_a_snapshot_with_what_is_now_refused_opens_and_is_corrected():
    saved = conversation("claude-fable-5", prompt=[picture(), text()], advisor=None).to_dict()
    saved["settings"]["params"]["thinking"] = {"type": "disabled"}
    saved["settings"]["instructions"] = ["a\ud83c"]
    saved["transcript"][0]["content"][0]["source"]["media_type"] = "image/gif"
    assert images_in(send(Conversation.from_dict(saved))) == 1


def test_a_snapshot_with_an_emptied_message_is_refused():
    step(chat := conversation(), "A.")
    (saved := chat.to_dict())["transcript"][-1]["content"] = []
    with pytest.raises(SnapshotError, match="empty"):
        Conversation.from_dict(saved)


def test_a_container_can_be_dropped():
    step(chat := conversation(), "A.", container={"id": "container_1"})
    for overrides in ({"container": None}, {}):
        chat.add_user("More.")
        assert "container" not in send(chat, **overrides)
        chat.receive(response("A."))


def test_no_thinking_parameter_is_adaptive_on_a_binding_model():
    sent = request(user(result()), assistant(thinking(), "A."), GO, model=BINDING, tools=[])
    governed = Governor().start(sent).request
    assert (governed["thinking"]["type"], "thinking" in kinds(governed)) == ("adaptive", True)


DAMAGED = "Could not process image"


@pytest.mark.parametrize(
    "error",
    [
        f"messages.0.content.2.image.source.base64.data: {DAMAGED}. See the documentation.",
        f"Model Group=pdf-reader: messages[0].content[2]: {DAMAGED}",
        {"Message": f"messages.0.content.2: {DAMAGED}"},
        {"errors": [{"message": f"messages.0.content.2: {DAMAGED}"}]},
    ],
)
def test_an_error_about_one_image_takes_that_image_alone(error):
    mended = repair(request(user(pdf(1), picture(2, 2), picture(3, 3))), error).request
    assert [b["type"] for b in mended["messages"][0]["content"]] == ["document", "image", "text"]


@pytest.mark.parametrize("path", ["[0].tool_result.content[1]", ".0.content.1"])
def test_a_position_inside_a_result_is_used_however_it_is_spelt(path):
    shots = result("a") | {"content": [picture(side, 1) for side in (1, 2, 3)]}
    asked = request(GO, assistant(use("a")), user(shots))
    mended = repair(asked, f"messages.2.content{path}.image.source: {DAMAGED}").request
    parts = mended["messages"][2]["content"][0]["content"]
    assert [part["type"] for part in parts] == ["image", "text", "image"]


def test_citations_follow_documents_that_change_places():
    first, second = ({"type": "document", "source": {"type": "text", "data": d}} for d in "AB")
    cited = text("A.") | {"citations": [{"type": "char_location", "document_index": 0}]}
    late = user(first, result("a") | {"content": [second]})
    mended = repair([GO, assistant(use("a")), late, assistant(cited), GO]).request
    assert mended[3]["content"][0]["citations"][0]["document_index"] == 1


def test_what_only_a_stray_field_says_is_kept():
    streamed = use("a") | {"input": {}, "partial_json": '{"path": "x"}'}
    output = {"type": "tool_result", "tool_use_id": "a", "text": "14"}
    mended = repair([user(picture() | {"text": "A cat."}), assistant(streamed), user(output)])
    assert [each["content"] for each in mended.request] == [
        [picture(), text("A cat.")],
        [use("a") | {"input": {"path": "x"}}],
        [{"type": "tool_result", "tool_use_id": "a", "content": [text("14")]}],
    ]


def with_data(data):
    return picture() | {"source": picture()["source"] | {"data": data}}


@pytest.mark.parametrize("data", ["shots/a.png", base64.b64encode(b"<html>404</html>").decode()])
def test_a_path_or_a_web_page_is_no_image(data):
    assert [each.rule for each in check([user(with_data(data))])] == ["unusable-image"]
    with pytest.raises(InvalidInput, match="an image is"):
        conversation().add_user([with_data(data)])


def test_base64_that_went_through_str_is_corrected():
    slip = with_data(str(picture()["source"]["data"].encode()))
    assert repair([user(slip)]).request == [user(picture())]


def test_half_a_character_is_found_in_read_only_data_too():
    sent = request(user("Go."), assistant(use(input={"a": "\ud83d"})), user(result()))
    assert [problem.rule for problem in check(freeze(sent))] == ["lone-surrogate"]
