"""The chat page, in a real browser at a phone's width."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers.serving import COUNT, Served, assert_idle, start_engine

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server():
    with Served(
        start_engine(draft="ngram", adaptive_speculation=False), api_key="secret"
    ) as served:
        yield served


@pytest.fixture
def page(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page, faults = browser.new_page(viewport={"width": 360, "height": 640}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_role("button", name="Settings").press("Enter")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Temperature").fill("0")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not faults


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_reply_is_stopped_tried_again_and_kept(server, page):
    with server.stepping() as gate:
        say(page, COUNT["messages"][0]["content"])
        gate.permits.release(3)
        expect(page.locator("details")).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator(".facts")).to_contain_text("stopped")
    assert_idle(server.engine)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".facts")).to_contain_text("% of drafts accepted")
    page.reload()
    expect(page.get_by_text("I reached 29.")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text("tokens a second")
    expect(page.get_by_text("I count 3")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("I count 3")).to_be_visible()
    say(page, "a b " * 999)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a b " * 999)
    expect(page.locator("article")).to_have_count(2)


def test_markdown_is_rendered_and_html_is_not(page):
    evil = "<img src=x onerror=alert(1)>"
    text = f"# A\n***b*** {evil} [c](javascript:alert(1)) [d](https://d.example/(e))"
    text += "\n\n1. e\n   - `f`\n2. g\n\n"
    text += f"m\n|h|i|\n|-|-|\n|j|k|\n\n```html\n{evil}{'x' * 200}\n```\n{'> ' * 5000}l"
    chunk = {"choices": [{"delta": {"content": text}}], "usage": {"completion_tokens": 1}}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    say(page, evil)
    expect(page.locator("main pre")).to_contain_text(evil)
    counts = {"img": 0, "a": 1, "h2": 1, "strong em": 1, "ol > li": 2, "ol ul code": 1, "td": 2}
    assert {tag: page.locator(f"main {tag}").count() for tag in counts} == counts
    expect(page.locator("main a")).to_have_attribute("href", "https://d.example/(e)")
