"""The console, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboards.conftest import MARKUP, NUM_ROWS, load, say


@pytest.fixture
def console(browser, server):
    faults, urls = [], []

    def sign_in(key="operator-key", **options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Open").click()
        return page

    yield sign_in
    for context in browser.contexts:
        context.close()
    assert not faults and all(url.startswith(server.url) and "-key" not in url for url in urls)


def test_a_chat_streams_the_apis_reply_and_markup_stays_text(console, server):
    page = console()
    page.get_by_label("Temperature").fill("0")
    reply = say(page, MARKUP)
    expect(reply).to_contain_text(re.compile(r"first token \d.*\d tok/s"))
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=60_000)
    ask = {"messages": [{"role": "user", "content": MARKUP}], "temperature": 0}
    answer = server.call("/v1/chat/completions", ask, headers={"x-api-key": "operator-key"}).json
    assert reply.locator(".text").text_content() == answer["choices"][0]["message"]["content"] != ""
    expect(page.locator(".message.user")).to_have_text(MARKUP)
    expect(page.locator("#injected")).to_have_count(0)


def test_under_load_timelines_fill_and_a_chat_is_told_its_position_and_degradation(console, server):
    page = console("guest-key")
    expect(page.locator(".decoder")).to_contain_text(f"0 of {NUM_ROWS} places")
    with load(server, 80, 150) as streams:
        expect(page.locator(".decoder .request:not(.over) .decode")).to_have_count(NUM_ROWS)
        expect(page.locator(".decoder .request .prefill").first).to_be_attached()
        expect(page.locator(".queue .request .queued")).to_have_count(16)
        expect(page.locator(".decoder")).to_contain_text("Breaker tripped")
        reply = say(page, "hello")
        expect(reply).to_contain_text(re.compile(r"queued, position \d\d"))
        for stream in streams[-20:]:
            stream.leave()
        for stream in [stream for stream in streams if not stream.chunks][2 * NUM_ROWS :]:
            stream.leave()
        expect(reply).to_contain_text("degraded: greedy")
    expect(page.locator(".decoder")).to_contain_text(f"0 of {NUM_ROWS} places")


def test_only_an_operator_sees_other_tenants_and_the_diagnosis(console, server):
    for key in ("operator-key", "guest-key"):
        with load(server, 1, 5, key) as (stream,):
            stream.result()
    operator, guest = console(), console("guest-key")
    for page, names in [(operator, [MARKUP, "ops"]), (guest, [MARKUP])]:
        page.get_by_label("Cohorts").select_option("tenant")
        expect(page.locator(".cohort td:first-child")).to_have_text(names)
        expect(page.locator("#injected")).to_have_count(0)
    expect(operator.locator("#diagnosis")).to_contain_text(re.compile("All is well|Try: "))
    expect(guest.locator("#diagnosis")).to_contain_text(f"You see the requests of {MARKUP}.")
    assert "ops" not in guest.locator("#decoders").text_content()


def test_a_wrong_key_is_asked_for_again(console):
    page = console("wrong")
    expect(page.get_by_role("alert")).to_have_text("That key is not known.")
    expect(page.locator("main")).to_be_hidden()


def test_it_fits_a_phone_and_has_both_themes(console):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page = console(viewport={"width": 360, "height": 700}, color_scheme="dark")
    expect(page.locator(".decoder")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    dark = background()
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator(".decoder")).to_be_visible()
    assert background() != dark
