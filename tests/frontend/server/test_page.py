"""The chat page, in a real browser at a phone's width."""

import base64
import io
import json
import shutil
from unittest import mock

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.helpers.media_cases import pixels
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import COUNT, DATA, Served, assert_idle, metric, start_engine, wait_until
from tests.helpers.vision import write_vision_model

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")
expect.set_options(timeout=60_000)

WIDTH = 360
CHAT = "**/chat/completions"
QUESTION = COUNT["messages"][0]["content"]
FORMAT_1 = json.loads((DATA / "page-format-1.json").read_bytes())
FILL_STORAGE = """() => {
  for (let size = 1 << 22, number = 0; size; ) {
    try { localStorage.setItem(number++, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


@pytest.fixture(scope="module")
def server():
    with Served(
        start_engine(draft="ngram", adaptive_speculation=False), api_keys=["secret"]
    ) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


class Tabs:
    """One browser profile. The real server answers, unless a test has scripted the next reply."""

    def __init__(self, browser, url):
        self.url, self.faults, self.requests, self._scripted = url, [], [], []
        self.context = browser.new_context(viewport={"width": WIDTH, "height": 640})
        self.context.set_default_timeout(60_000)
        self.context.on("weberror", lambda error: self.faults.append(error.error))
        self.context.on(
            "request", lambda sent: sent.url.startswith(url) or self.faults.append(sent.url)
        )
        self.context.route(CHAT, self._answer)

    def _answer(self, route):
        self.requests.append(route.request.post_data_json)
        self._scripted.pop(0)(route) if self._scripted else route.continue_()

    def open(self, stored=None):
        page = self.context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        if stored:
            page.goto(f"{self.url}/page/style.css")
            page.evaluate("stored => { Object.assign(localStorage, stored); }", stored)
        page.goto(self.url)
        return page

    def script(self, answer):
        self._scripted.append(answer)

    def wait_for_script(self, page):
        """Until its requests have come. Playwright handles routes only while it is being called."""
        wait_until(lambda: page.evaluate("true") and not self._scripted)

    def ask(self, page, question, reply):
        self.script(streams(reply))
        say(page, question)
        expect(page.locator(".reply").last).to_contain_text(reply)
        expect(page.locator("#send")).to_be_enabled()

    @property
    def last_prompt(self):
        return [message["content"] for message in self.requests[-1]["messages"]]


@pytest.fixture
def tabs(browser, server):
    profile = Tabs(browser, server.url)
    yield profile
    widths = [
        page.evaluate("document.documentElement.scrollWidth") for page in profile.context.pages
    ]
    profile.context.close()
    assert max(widths) <= WIDTH
    assert not profile.faults


@pytest.fixture
def page(tabs):
    return tabs.open(
        {"jaxserve.v2.setting.key": '"secret"', "jaxserve.v2.setting.temperature": '"0"'}
    )


def streams(text, end="data: [DONE]\n\n"):
    chunk = {"choices": [{"delta": {"content": text}}], "usage": {"completion_tokens": 1}}
    return lambda route: route.fulfill(body=f": keep-alive\n\ndata: {json.dumps(chunk)}\n\n{end}")


def fails(status, message, param=None):
    error = {"message": message, "param": param, "code": status}
    return lambda route: route.fulfill(status=status, json={"error": error})


def unreachable(route):
    route.abort()


def hangs(route):
    pass


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def change_setting(page, label, value):
    page.get_by_role("button", name="Settings").press("Enter")
    page.get_by_label(label).fill(value)
    page.evaluate("() => { window.closing = new Promise((done) => (settings.onclose = done)); }")
    page.keyboard.press("Escape")
    page.evaluate("closing.then(() => null)")  # the event comes a frame later


def expect_messages(page, *texts):
    """The questions, and the replies that are not folded away."""
    expect(page.locator(".user, .assistant > .reply > div")).to_have_text(list(texts))


def stored_text(page):
    return page.evaluate("JSON.stringify({...localStorage})")


def centre(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def start_counting(page, gate):
    """Leaves the real engine waiting in the middle of its reasoning."""
    say(page, QUESTION)
    gate.permits.release(6)
    expect(page.locator(".reasoning")).to_contain_text("I count")


def test_a_reply_is_stopped_tried_again_and_kept(server, page):
    with server.stepping() as gate:
        start_counting(page, gate)
        page.keyboard.press("Escape")
        expect(page.locator(".facts")).to_contain_text("stopped")
    assert_idle(server.engine)
    with server.stepping(), page.expect_response("**/metrics"):
        page.get_by_role("button", name="Retry").click()
    expect(page.locator("main")).to_contain_text("% of drafts accepted")
    page.reload()
    expect(page.get_by_text("I reached 29.")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text("tokens a second")
    expect(page.get_by_text("I count 3")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("I count 3")).to_be_visible()
    say(page, "a b " * 999)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long for this model")
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_have_value("a b " * 999)


# Several tabs


def test_two_tabs_keep_each_others_turns(tabs, page):
    tabs.ask(page, "q1", "a1")
    other = tabs.open()
    tabs.ask(page, "q2", "a2")
    tabs.ask(page, "q3", "a3")
    expect_messages(other, "q1", "a1", "q2", "a2", "q3", "a3")
    tabs.ask(other, "q4", "a4")
    assert tabs.last_prompt == ["q1", "a1", "q2", "a2", "q3", "a3", "q4"]
    for tab in (page, other):
        tab.reload()
        expect_messages(tab, "q1", "a1", "q2", "a2", "q3", "a3", "q4", "a4")


def test_replies_that_overlap_in_two_tabs_are_both_kept(tabs, page):
    held = []
    tabs.script(held.append)
    say(page, "slow")
    tabs.wait_for_script(page)
    other = tabs.open()
    expect(other.locator(".unanswered")).to_contain_text("another tab")
    tabs.ask(other, "quick", "first")
    streams("second")(held[0])
    expect_messages(other, "slow", "second", "quick", "first")
    page.reload()
    expect_messages(page, "slow", "second", "quick", "first")


def test_tabs_keep_their_own_conversation_and_text(tabs, page):
    page.clock.set_fixed_time(1_800_000_000)  # so that no id can rest on the time alone
    page.reload()
    other = tabs.open()
    other.clock.set_fixed_time(1_800_000_000)
    tabs.ask(page, "q1", "a1")
    tabs.ask(other, "q2", "a2")
    page.fill("#draft", "one")
    other.fill("#draft", "two")
    for tab, messages, text in ((page, ("q1", "a1"), "one"), (other, ("q2", "a2"), "two")):
        tab.reload()
        expect_messages(tab, *messages)
        expect(tab.locator("#draft")).to_have_value(text)


def test_two_tabs_keep_each_others_settings(tabs, page):
    other = tabs.open()
    change_setting(page, "System prompt", "Be brief.")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")
    change_setting(other, "Seed", "7")
    expect(page.get_by_label("Seed")).to_have_value("7")
    page.reload()
    tabs.ask(page, "q", "a")
    assert (tabs.last_prompt, tabs.requests[-1]["seed"]) == (["Be brief.", "q"], 7)


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_deleted_conversation_stays_deleted(tabs, page, is_writing):
    tabs.ask(page, "private question", "private answer")
    other = tabs.open()
    if is_writing:
        tabs.script(hangs)
        say(other, "private too")
        tabs.wait_for_script(other)
        expect(page.locator(".user")).to_have_count(2)
    other.fill("#draft", "typed")
    page.click("#delete")
    expect(other.locator("article")).to_have_count(0)
    expect(other.locator("#draft")).to_have_value("typed")
    expect(other.locator("#send")).to_be_enabled()
    wait_until(lambda: ".message." not in stored_text(other))
    tabs.ask(other, "q", "a")
    other.reload()
    expect(other.locator("#conversations option")).to_have_text(["q"])
    assert "private" not in stored_text(other)


# Retry and second clicks


@pytest.mark.parametrize(
    "failure",
    [unreachable, fails(400, "no"), fails(500, "oh"), streams("half", end=""), streams("\n")],
    ids=["unreachable", "refused", "error", "cut", "empty"],
)
def test_a_retry_that_fails_leaves_the_answer(tabs, page, failure):
    tabs.ask(page, "q", "old")
    tabs.script(failure)
    page.click("#retry")
    tabs.wait_for_script(page)
    expect(page.locator("#retry")).to_be_enabled()
    page.reload()
    expect(page.get_by_text("old", exact=True)).to_be_visible()
    tabs.ask(page, "next", "more")
    assert tabs.last_prompt == ["q", "old", "next"]


def test_a_new_answer_folds_the_old_one_away_when_it_is_whole(server, tabs, page):
    tabs.ask(page, QUESTION, "old")
    with server.stepping() as gate:
        page.click("#retry")
        gate.permits.release(6)
        expect(page.locator(".reasoning").last).to_contain_text("I count")
        expect(page.get_by_text("old", exact=True)).to_be_visible()
    expect_messages(page, QUESTION, "I reached 29.")
    assert tabs.last_prompt == [QUESTION]
    page.reload()
    page.get_by_text("Earlier answer").click()
    expect(page.get_by_text("old", exact=True)).to_be_visible()


def test_a_second_click_on_send_or_stop_does_nothing(server, tabs, page):
    with server.stepping() as gate:
        page.fill("#draft", QUESTION)
        place = centre(page, "#send")
        page.mouse.dblclick(*place)
        gate.permits.release(6)
        expect(page.locator(".reasoning")).to_contain_text("I count")
        page.mouse.click(*place)
        expect(page.get_by_role("status")).to_have_text("Writing…")
        place = centre(page, "#stop")
        page.mouse.click(*place)
        expect(page.locator(".facts")).to_contain_text("stopped")
        page.mouse.click(*place)
        expect(page.get_by_role("status")).to_be_empty()
        expect(page.locator(".reasoning")).to_contain_text("I count")
    assert len(tabs.requests) == 1
    assert_idle(server.engine)


# Reloads and failed questions


def test_a_reply_in_progress_is_stored_and_marked_as_cut(server, tabs, page):
    with server.stepping() as gate:
        start_counting(page, gate)
        other = tabs.open()  # it sees what a crash of the first tab would leave
        expect(other.locator(".reasoning")).to_contain_text("I count")
        expect(other.locator(".facts")).to_contain_text("unfinished")
        page.reload()
        expect(page.locator(".reasoning")).to_contain_text("I count")
        expect(page.locator(".facts")).to_contain_text("cut off")
    assert_idle(server.engine)


def test_typed_text_outlasts_its_tab_and_another_tabs_typing(tabs, page):
    page.fill("#draft", "first\nthought")
    page.reload()
    expect(page.locator("#draft")).to_have_value("first\nthought")
    other = tabs.open()
    expect(other.locator("#draft")).to_have_value("first\nthought")
    tabs.ask(other, "q", "a")
    wait_until(lambda: "thought" in stored_text(other))
    page.close()
    other.reload()
    expect(other.locator("#draft")).to_have_value("")
    expect(tabs.open().locator("#draft")).to_have_value("first\nthought")


@pytest.mark.parametrize(
    ("failure", "mark"), [(unreachable, "Not answered"), (streams("half", end=""), "cut off")]
)
def test_a_failed_question_is_marked_and_reaches_the_model_once(tabs, page, failure, mark):
    tabs.script(failure)
    say(page, "q")
    expect(page.get_by_role("alert")).to_be_visible()
    page.reload()
    expect(page.locator(".mark")).to_contain_text(mark)
    tabs.ask(page, "q", "whole")
    assert tabs.last_prompt == ["q"]
    expect_messages(page, "q", "whole")
    for question in ("lost", "lost too"):
        tabs.script(failure if question == "lost" else unreachable)
        say(page, question)
        expect(page.get_by_role("alert")).to_be_visible()
    tabs.ask(page, "lost", "found")
    assert tabs.last_prompt == ["q", "whole", "lost"]


def test_a_refused_question_does_not_replace_newer_text(tabs, page):
    held = []
    tabs.script(held.append)
    say(page, "refused")
    tabs.wait_for_script(page)
    page.fill("#draft", "newer")
    fails(400, "no")(held[0])
    expect(page.locator(".unanswered")).to_contain_text("Later messages are sent without it")
    expect_messages(page, "refused")
    expect(page.locator("#draft")).to_have_value("newer")


# The stored format


@pytest.mark.parametrize("is_full", [False, True])
def test_what_the_first_format_stored_opens_whole(tabs, is_full):
    page = tabs.open(FORMAT_1)
    if is_full:
        page.evaluate("localStorage.removeItem('jaxserve.v2.open')")
        page.evaluate(FILL_STORAGE)
        page.reload()
    expect(page.locator("#model")).to_have_text("tiny")
    for name, value in json.loads(FORMAT_1["jaxserve.settings"]).items():
        expect(page.locator(f"[name={name}]")).to_have_value(value)
    table = "A table, <i>please</i>\nin two lines"
    expect_messages(page, "Count from 3 to 29.", "I reached 29.", table, "ab1日本語 🙂")
    expect(page.locator(".reasoning div").first).to_have_text("I count 3, 4, 5.")
    expect(page.locator(".facts")).to_have_text(["9 tokens"] * 2)
    page.select_option("#conversations", index=0)
    expect(page.locator(".reasoning div")).to_have_text("I count 3,")
    expect(page.locator(".facts")).to_have_text("6 tokens · 434.8 tokens a second · stopped")
    page.select_option("#conversations", index=1)
    expect_messages(page, "Is anyone there?", "Is anyone there?", "Yes, I am here.")
    expect(page.locator(".unanswered")).to_have_count(1)


def test_a_conversation_of_the_first_format_goes_on_and_is_deleted(tabs):
    damaged = {"jaxserve.chat.1": "{", "jaxserve.chat.2": "{}", "jaxserve.v2.message.3.4": "5"}
    page = tabs.open(FORMAT_1 | damaged)
    page.select_option("#conversations", label="Is anyone there?")
    tabs.ask(page, "Good.", "Indeed.")
    assert tabs.last_prompt[1:] == ["Is anyone there?", "Yes, I am here.", "Good."]
    page.reload()
    expect_messages(page, *["Is anyone there?"] * 2, "Yes, I am here.", "Good.", "Indeed.")
    page.click("#delete")
    change_setting(page, "API key", "")
    page.reload()
    expect(page.locator("#conversations option")).to_have_count(3)
    expect(page.get_by_label("Seed")).to_have_value("7")
    assert not [word for word in ("anyone", "Indeed", "secret") if word in stored_text(page)]


def test_a_full_storage_is_reported_and_catches_up_when_there_is_room(tabs, page):
    tabs.ask(page, "old " * 2000, "a")
    page.click("#new")
    page.evaluate(FILL_STORAGE)
    tabs.ask(page, "q", "kept")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    page.select_option("#conversations", index=1)
    page.click("#delete")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    page.select_option("#conversations", label="q")
    expect_messages(page, "q", "kept")


# Markdown


def show(tabs, page, text):
    tabs.script(streams(text))
    say(page, "q")
    expect(page.locator(".reply")).to_be_visible()
    expect(page.locator("#send")).to_be_enabled()


def test_markdown_is_rendered_and_html_is_not(tabs, page):
    evil = "<img src=x onerror=alert(1)>"
    text = f"# A\n***b*** {evil} [c](javascript:alert(1)) [d](https://d.example/(e)) [f](/health)"
    text += "\n\n3. e\n   - `f`\n4. ![g](https://g.example/g.png)\n\n<script>h</script>\n\n"
    text += f"m\n|h|i|\n|-|-:|\n|j|k|\n\n```html\n{evil}{'x' * 200}\n```"
    show(tabs, page, text)
    expect(page.locator("main pre")).to_contain_text(evil)
    expect(page.locator(".reply p").first).to_contain_text(evil)
    counts = {"img": 0, "script": 0, "h2": 1, "em strong": 1, "ol[start='3'] > li": 2, "td": 2}
    assert {tag: page.locator(f"main {tag}").count() for tag in counts} == counts
    links = page.locator("main a").evaluate_all("links => links.map((link) => link.href)")
    assert links == ["https://d.example/(e)", "https://g.example/g.png"]
    expect(page.locator("td").last).to_have_css("text-align", "right")
    tabs.ask(page, evil, "ok")
    expect(page.locator(".user").last).to_have_text(evil)


def test_markdown_hides_no_words(tabs, page):
    for text, words in {
        "[1]: https://source.example": "https://source.example",
        "|a|b|\n|-|-|\n|`x|y`|last cell|": "last cell",
        "call __init__ first": "call __init__ first",
        "> " * 5000 + "deep": "deep",
    }.items():
        page.click("#new")
        show(tabs, page, text)
        expect(page.locator(".reply")).to_contain_text(words)


def test_a_wide_table_scrolls_and_breaks_no_word(tabs, page):
    sentence = "A sentence of ordinary words that is far wider than a phone, and then some more."
    show(
        tabs,
        page,
        f"|Name|Price|Date|Note|\n|-|-|-|-|\n|Strawberry|1,234.56|2024-01-31|{sentence}|",
    )
    lines = page.locator("td").evaluate_all("""cells => cells.map((cell) => {
      const range = new Range();
      range.selectNodeContents(cell);
      return range.getClientRects().length;
    })""")
    assert lines[:3] == [1, 1, 1]
    assert 1 < lines[3] <= 5
    page.locator(".table").press("ArrowRight")
    expect(page.locator(".table")).not_to_have_js_property("scrollLeft", 0)
    assert page.locator("main").evaluate("main => main.scrollWidth") <= WIDTH


@pytest.mark.parametrize("is_secure", [True, False])
def test_code_is_copied_by_keyboard(tabs, page, is_secure):
    code = f"if a < b:\n\tprint('&amp;', {is_secure})"
    show(tabs, page, f"```python\n{code}\n```")
    if not is_secure:  # as over plain HTTP to another machine
        page.evaluate("delete Navigator.prototype.clipboard")
    page.locator("main").press("Tab")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".code button")).to_have_text("Copied")
    page.locator("#draft").press("ControlOrMeta+v")
    expect(page.locator("#draft")).to_have_value(code)


# Failures in the page's own words


def test_a_missing_key_and_a_wrong_one_are_told_apart(tabs):
    page = tabs.open()
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("wants its API key")
    change_setting(page, "API key", "clé")
    expect(alert).to_contain_text("a character that no key has")
    change_setting(page, "API key", "wrong")
    expect(alert).to_contain_text("does not accept this API key")
    say(page, "q")
    expect(page.locator(".unanswered")).to_be_visible()
    change_setting(tabs.open(), "API key", "secret")
    expect(page.locator("#model")).to_have_text("tiny")
    expect(alert).to_have_count(0)


def test_a_page_opened_during_warm_up_notices_its_end(server, tabs, page):
    with mock.patch.object(server.server.models, "is_ready", False):
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("still loading")
        say(page, QUESTION)
        expect(page.locator(".unanswered")).to_be_visible()
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.click("#retry")
    expect_messages(page, QUESTION, "I reached 29.")


def test_a_page_notices_that_the_server_is_back(tabs, page):
    show(tabs, page, "line\n\n" * 40)
    page.route("**/v1/models", unreachable)
    tabs.script(streams("half", end=""))
    say(page, "q")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator(".mark")).to_be_in_viewport()
    page.unroute("**/v1/models")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_invalid_setting_is_named_as_the_form_names_it(tabs, page):
    alert = page.get_by_role("alert")
    for label, value, words in [
        ("Temperature", "101", "Temperature must be a number from 0 to 100."),
        ("Top p", "2", "Top p must be a number from 0 to 1."),
        ("Top k", "1.5", "Top k must be a whole number"),
        ("Seed", "9" * 20, "Seed must be a whole number"),
        ("Most tokens", "0", "Most tokens must be a whole number above 0."),
        ("Most tokens", "9999", "Most tokens is more than this conversation leaves"),
    ]:
        change_setting(page, label, value)
        say(page, "q")
        expect(alert).to_contain_text(words)
        expect(alert).not_to_contain_text("_")
        expect(page.locator("#draft")).to_have_value("q")
        change_setting(page, label, "")
        expect(alert).to_have_count(0)
    assert len(tabs.requests) == 1
    page.click("#open-settings")
    page.get_by_label("Top k").press_sequentially("1e")  # which the field reports as empty
    page.keyboard.press("Escape")
    expect(alert).to_contain_text("Top k must be")


def test_other_failures_are_explained(tabs, page):
    late_error = 'data: {"error": {"message": "it broke", "code": 500}}\n\n'
    for failure, words in [
        (fails(400, "top_k: must be under max_tokens", "top_k"), "Top k: must be under Most"),
        (fails(429, "the queue is at its limit of 1"), "The server is busy"),
        (fails(503, "the engine is asleep; call wake_up first"), "The model is asleep"),
        (lambda route: route.fulfill(status=502, body="<html>"), "the status 502"),
        (streams("a", end="data: {\n\n"), "this page cannot read"),
        (streams(""), "reply was empty"),
        (streams("b", end=late_error), "could not answer: it broke"),
    ]:
        tabs.script(failure)
        say(page, "q")
        expect(page.get_by_role("alert")).to_contain_text(words)
    tabs.ask(page, "q", "fine")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_hung_metrics_hold_up_neither_a_reply_nor_stop(tabs, page):
    page.route("**/metrics", hangs)
    tabs.ask(page, "q", "a")
    tabs.script(hangs)
    say(page, "slow")
    page.click("#stop")
    expect(page.locator(".unanswered")).to_contain_text("stopped")
    expect(page.locator("#send")).to_be_enabled()


def test_the_picker_shows_every_model_and_the_choice_is_asked_and_kept(browser, tmp_path):
    embedder = write_retriever("bert", tmp_path)
    with Served(start_engine(embedder, max_model_len=64, served_model_name="embedder")) as server:
        others = [start_engine(served_model_name=name) for name in ("first", "<b>second")]
        for engine in others:
            server.server.models.attach(engine)
        tabs = Tabs(browser, server.url)
        page = tabs.open({"jaxserve.v2.setting.max_tokens": '"3"'})
        options = page.locator("#model option")
        expect(options).to_have_text(["embedder (embeddings)", "first", "<b>second"])
        expect(options.first).to_be_disabled()
        expect(page.locator("#model")).to_have_value("first")
        page.locator("#model").select_option("<b>second")
        page.reload()
        expect(page.locator("#model")).to_have_value("<b>second")
        say(page, "Hello")
        expect(page.locator(".facts")).to_contain_text("3 tokens")
        assert [metric(engine, "generation_tokens_total") for engine in others] == [0, 3]
        assert (page.evaluate("document.documentElement.scrollWidth"), tabs.faults) == (WIDTH, [])
        tabs.context.close()
        for engine in others:
            engine.core.close()


HAND_OVER = """([type, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(content)], "a.png", { type: "image/png" }));
  const Kind = type === "paste" ? ClipboardEvent : DragEvent;
  const fields = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  return document.getElementById("draft").dispatchEvent(new Kind(type, fields));
}"""
STORED_IMAGES = "import('./page/images.js').then((images) => images.imageIds())"


def picture(kind, *shape):
    Image.fromarray(pixels(*shape)).save(content := io.BytesIO(), kind)
    return {"name": f"a.{kind}", "mimeType": f"image/{kind}", "buffer": content.getvalue()}


def sent_images(message):
    urls = (part["image_url"]["url"] for part in message["content"] if "image_url" in part)
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_images_are_attached_pasted_and_dropped_and_last_as_long_as_their_chat(browser, tmp_path):
    small = picture("png", 30, 40)
    engine = start_engine(write_vision_model("gemma3", tmp_path), max_num_batched_tokens=8)
    with Served(engine) as server:
        tabs = Tabs(browser, server.url)
        page = tabs.open({"jaxserve.v2.setting.max_tokens": '"3"'})
        with page.expect_file_chooser() as choice:
            page.get_by_role("button", name="Image").click()
        choice.value.set_files([picture("bmp", 100, 4096), small | {"buffer": b"no image"}])
        expect(page.locator("#error")).to_contain_text("a.png is not an image")
        for event in ("paste", "drop", "drop"):
            assert not page.evaluate(HAND_OVER, [event, [*small["buffer"]]])
        expect(page.locator("#attached img")).to_have_count(4)
        page.get_by_label("Remove this image").last.click()
        page.reload()
        expect(page.locator("#attached img[src]")).to_have_count(3)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".facts")).to_contain_text("3 tokens")
        scaled, *others = sent_images(tabs.requests[0]["messages"][0])
        assert (Image.open(io.BytesIO(scaled)).size, others) == ((2048, 50), [small["buffer"]] * 2)

        page.reload()
        expect(page.locator(".user img[src]")).to_have_count(3)
        expect(page.locator("#attached img")).to_have_count(0)
        expect(page.get_by_role("button", name="Image")).to_be_visible()
        page.evaluate(HAND_OVER, ["drop", [*small["buffer"]]])
        tabs.script(fails(400, "messages: image 3: has too many pixels", "messages"))
        say(page, "And this?")
        expect(page.locator("#error")).to_contain_text("refused an image")
        expect(page.locator("#attached img")).to_have_count(1)
        assert tabs.requests[1]["messages"][0] == tabs.requests[0]["messages"][0]
        assert page.evaluate("document.documentElement.scrollWidth") == WIDTH
        page.get_by_role("button", name="Delete").click()
        assert (len(page.evaluate(STORED_IMAGES)), tabs.faults) == (1, [])  # the unsent one
        tabs.context.close()


def test_a_model_for_text_takes_no_image(page):
    expect(page.locator("#model option")).to_have_count(1)
    assert not page.evaluate(HAND_OVER, ["drop", [*picture("png", 3, 3)["buffer"]]])
    expect(page.locator("#error")).to_have_text("This model does not read images.")
    expect(page.locator("#attach")).to_be_hidden()
