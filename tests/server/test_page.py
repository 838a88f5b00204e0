"""The chat page, in Chromium."""

import json
import os
import re
import shutil

import pytest
import scripted_model
import serving
from playwright.sync_api import expect, sync_playwright

from draftwood.server.page.markdown import render

HOSTILE = (
    '<img src=x onerror="window.owned=1"> <script>window.owned=1</script> [a](javascript:window.owned=1)\n\n'
    "![b](http://images.invalid/b.png)\n\n```html\n</code><b>c</b>\n```\n\n| d |\n|--:|\n| e |"
)
PIECES = ["<think>\nLet", " me <b>think</b>.\n</think>\n\n", "It is", " **sunny**.\n\n", HOSTILE]
SCRIPTS = [["\n", *PIECES, "<|end|>"], ["!", "again ", "and ", "again "]]  # with thinking off, it never ends


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model = scripted_model.write(folder / "model", 2**20, scripts=SCRIPTS)
    with serving.serve(folder, model, "--method", "plain") as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    """Signed in. A test fails on a script's error, a refusal by the security policy, or a call to another host."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        sign_in(page, serving.KEY)
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
    assert not faults


def sign_in(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key + "\n")


def send(page, text):
    """Returns the request's body."""
    with page.expect_request("**/completions") as request:
        page.get_by_label("Message", exact=True).fill(text)
        page.keyboard.press("Enter")
    return request.value.post_data_json


def answered(page, count=1):
    expect(page.locator(".assistant strong")).to_have_count(count)
    expect(page.locator(".assistant table")).to_have_count(count)
    expect(page.locator("#send")).to_be_visible()


def configure(page, **fields):
    page.get_by_role("button", name="Settings").click()
    for name, value in fields.items():
        field = page.locator(f"#settings [name={name}]")
        field.select_option(value) if name in ("thinking", "theme") else field.fill(value)
    page.get_by_role("button", name="Done").click()


def test_a_conversation_and_its_settings_survive_a_reload(page):
    configure(page, system="Be brief.", top_k="1")
    send(page, "How is the weather?")
    answered(page)
    assert "tokens a second · 1.00 tokens a round" in page.locator(".assistant .stats").inner_text()
    before = page.locator("#messages").inner_html()
    page.get_by_label("Message", exact=True).fill("Not yet sent")
    page.reload()
    answered(page)
    assert page.locator("#messages").inner_html() == before
    expect(page.locator("#input")).to_have_value("Not yet sent")
    body = send(page, "And tomorrow?")
    assert [each["role"] for each in body["messages"]] == ["system", "user", "assistant", "user"]
    assert (body["top_k"], body["messages"][2]["content"]) == (1, "".join(PIECES[2:]))


def test_html_in_an_answer_stays_text(page):
    send(page, "<h1>Mine</h1>")
    answered(page)
    content = page.locator(".assistant .content")
    for text in ('<img src=x onerror="window.owned=1"> <script>', "javascript:", "</code><b>c</b>"):
        expect(content).to_contain_text(text)
    reasoning = page.locator(".assistant .reasoning div")
    expect(reasoning).to_be_hidden()
    page.get_by_text("Reasoning").last.click()
    expect(reasoning).to_have_text("Let me <b>think</b>.")
    assert content.locator("a").evaluate_all("all => all.map(a => a.href)") == ["http://images.invalid/b.png"]
    assert content.locator("pre .nt").count() > 0  # highlighted

    page.get_by_role("switch").check()
    assert content.locator(".round").all_text_contents() == ["It is", " **sunny**.", "\n\n" + HOSTILE]
    assert page.locator("#messages, nav").locator("img, script, b, h1").count() == 0
    assert page.evaluate("window.owned") is None


def test_stopping_frees_the_request_and_keeps_the_text(page, server):
    configure(page, thinking="off")
    send(page, "Go on")
    expect(page.locator(".assistant")).to_contain_text("again and again")
    assert server.metric("requests_running") == 1
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .stats")).to_contain_text("stopped")
    serving.eventually(server.idle)
    assert server.metric("requests_total", reason="abort") == 1
    page.reload()
    expect(page.locator(".assistant")).to_contain_text("again and again")


def test_errors_are_shown_and_lose_nothing(page):
    send(page, "First")
    answered(page)
    configure(page, system="x" * 2**20)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    answered(page)  # the old answer

    configure(page, system="")
    event = json.dumps({"error": {"message": "<i>Broken</i>"}})
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {event}\n\n"), times=1)
    send(page, "Second")
    expect(page.get_by_role("alert")).to_have_text("<i>Broken</i>")
    page.route("**/completions", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Retry").last.click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Retry").last.click()
    answered(page, 2)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_oldest_turns_give_way_when_the_context_is_full(page):
    send(page, "First")
    answered(page)
    error = json.dumps({"error": {"message": "Too long", "code": "context_length_exceeded"}})
    page.route("**/completions", lambda route: route.fulfill(status=400, body=error), times=1)
    send(page, "Second")
    answered(page, 2)
    expect(page.locator(".assistant .stats").last).to_contain_text("left out to fit the context: 1")
    assert [each["content"] for each in send(page, "Third")["messages"][::2]] == ["Second", "Third"]


def test_a_prompt_that_leaves_the_answer_no_room_loses_its_oldest_turns(page):
    card = json.dumps({"data": [{"id": "small", "max_model_len": 400}]})
    page.route("**/v1/models", lambda route: route.fulfill(body=card))
    page.reload()
    expect(page.locator("#model")).to_have_text("small")
    for count, text in enumerate(("x" * 200, "Second"), 1):
        send(page, text)
        answered(page, count)
    expect(page.locator(".assistant .stats").last).to_contain_text("left out to fit the context: 1")


def test_a_message_that_failed_is_not_sent_again_and_a_failed_edit_changes_nothing(page):
    send(page, "First")
    answered(page)
    page.route("**/completions", lambda route: route.abort(), times=2)
    page.get_by_role("button", name="Edit").click()
    page.keyboard.type("Edited \n")
    expect(page.locator("#input")).to_have_value(re.compile("Edited"))
    answered(page)
    send(page, "Fails")
    expect(page.locator(".assistant .stats").last).to_contain_text("failed")
    assert [each["content"] for each in send(page, "Third")["messages"][::2]] == ["First", "Third"]


def test_editing_by_keyboard_alone_keeps_the_later_turns_as_another_chat(page):
    for count, text in enumerate(("First", "Second"), 1):
        page.keyboard.type(text + "\n")
        answered(page, count)
    first_edit = "document.activeElement === document.querySelector('.user button')"
    assert any(page.keyboard.press("Shift+Tab") or page.evaluate(first_edit) for _ in range(30))
    page.keyboard.press("Enter")
    page.keyboard.press("End")
    page.keyboard.type(", changed\n")
    expect(page.locator(".user .content")).to_have_text(["First, changed"])
    answered(page)
    page.get_by_role("button", name="First", exact=True).press("Enter")
    expect(page.locator(".user .content")).to_have_text(["First", "Second"])


def test_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 320, "height": 600})
    send(page, "w" * 200)
    answered(page)
    assert page.evaluate("[document.documentElement, scroller].every(each => each.scrollWidth <= 320)")
    brightness = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))"
    assert page.evaluate(brightness) > 200
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(brightness) < 50
    expect(page.get_by_role("button", name="New chat")).to_be_hidden()
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#empty")).to_be_visible()


def test_only_the_static_files_need_no_key(page, server):
    assert server.raw("/page/markdown", {"text": "a"}, Authorization="")[0] == 401
    assert server.raw("/page/markdown.py", Authorization="")[0] == 401
    page.evaluate("sessionStorage.clear()")
    page.reload()
    sign_in(page, "wrông")
    expect(page.get_by_text("did not accept that key")).to_be_visible()


def test_a_code_block_keeps_its_text_in_any_language():
    for language in ("console", "pycon", "nonsense", '"><script>', ""):
        html, _ = render(f"```{language}\n\n$ a < b\n>>> c")
        assert ("<script" in html, "&lt;" in html, "c" in html.partition("&gt;")[2]) == (False, True, True)
