"""The page, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sparkserve.protocol.state import LOG_FOLDER
from tests.support.gateways import KEY, Gateway
from tests.support.scripted_native import NAME, ScriptedNative

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        reason = "there is no Chromium; `scripts/test.sh setup --yes` installs it"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with sync_playwright() as driver:
        # No name but loopback's resolves, so the browser's own services reach nobody.
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(90_000)
    page.on("pageerror", lambda fault: faults.append(fault))
    page.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )
    yield page
    page.close()
    assert not faults


def log_in(page, key):
    page.get_by_label("This gateway needs its API key").fill(key)
    page.get_by_role("button", name="Open").click()


def test_the_page_shows_figures_two_answers_and_the_log_as_text(page, adopting):
    markup = adopting.servers["left"].reply
    (logs := adopting.cli.state / "left" / LOG_FOLDER).mkdir()
    (logs / "boot-000001.log").write_text(f"torch.OutOfMemoryError: CUDA out of memory. {markup}\n")
    page.goto(adopting.url)
    log_in(page, "wrong")
    expect(page.locator("#trouble")).to_contain_text("not this gateway's key")
    expect(page.locator("article")).to_have_count(0)
    log_in(page, KEY)

    left = page.locator("article[data-name=left]")
    expect(left.locator(".status")).to_have_text("ready")
    expect(left.locator(".figures")).to_contain_text("KV 25% of 26,112 tokens")
    expect(page.locator("#decode path.line")).to_have_count(2)
    expect(page.locator("#kv b")).to_have_text("25 | 25")
    expect(page.locator("#memory path.floor")).to_have_count(1)

    page.get_by_label("Prompt").fill("Hello")
    page.get_by_label("Prompt").press("Enter")
    expect(page.locator(".answer")).to_have_text([markup, "From the right"])
    expect(page.locator(".side .error")).to_have_text(["", ""])

    left.get_by_role("button", name="Log").click()
    expect(page.locator("#log pre")).to_contain_text(markup)
    expect(page.locator("#log .findings")).to_contain_text("Fix: ")
    assert page.locator("img").count() == 0 and page.title() == "sparkserve"


def test_the_buttons_start_and_stop_a_model(page, tmp_path):
    native = ScriptedNative(tmp_path)
    try:
        with Gateway(native.cli, native.recipe, "--native", key=None) as gateway:
            page.goto(gateway.url)
            row = page.locator(f"article[data-name={NAME}]")
            row.get_by_role("button", name="Start").click()
            expect(row.locator("progress")).to_be_visible()
            expect(row.locator(".status")).to_have_text("ready")
            assert native.state.healthy
            row.get_by_role("button", name="Stop").click()
            expect(row.locator(".status")).to_have_text("stopped")
            assert not native.state.alive
    finally:
        native.cli.run("stop")
