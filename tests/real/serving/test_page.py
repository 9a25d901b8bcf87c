"""The page to chat in, in headless Chromium."""

import json
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from tests.python.byte_tokenizer import TEMPLATE, byte_tokenizer, save_tokenizer
from tests.real.serving.server import serving, wait_until

FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    # It must talk to the server and to nothing else.
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"),
    *("--disable-breakpad", "--disable-domain-reliability", "--metrics-recording-only", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=\"document.title='changed'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromedriver"), "this test needs Debian's packages chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    with pytest.MonkeyPatch.context() as patch:
        # Selenium would otherwise look for a driver online, and report its use.
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
            yield driver


@pytest.fixture(scope="module")
def server(tiny_plan, tmp_path_factory):
    """All that its model can say is MARKUP, again and again."""
    files = {
        "tokenizer.json": byte_tokenizer([MARKUP]).to_str(),
        "generation_config.json": {"suppress_tokens": [token for token in range(256) if token != 3]},
    }
    folder = save_tokenizer(tmp_path_factory.mktemp("markup"), files, chat_template=TEMPLATE)
    flags = "--tokenizer", folder, "--name", MARKUP, "--kv-blocks", 4
    with serving(tiny_plan, *flags, TILEFUSE_API_KEY="sesame") as started:
        yield started


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
    return browser.execute_script(script, selector)


def say(browser, text):
    browser.find_element("id", "text").send_keys(text, Keys.ENTER)


def requests_of(browser):
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    return [event["params"]["request"] for event in events if event["method"] == "Network.requestWillBeSent"]


def test_a_chat_in_which_markup_stays_text(browser, server):
    browser.get(server.url)
    wait_until(lambda: texts(browser, "#problem") == ["Enter this server's API key."])
    browser.find_element("id", "key").send_keys("sesame", Keys.TAB)
    wait_until(lambda: texts(browser, "h1") == [MARKUP])

    # The pool holds 64 tokens, of which this prompt takes 14.
    say(browser, "<i>a</i>")
    wait_until(
        lambda: (
            texts(browser, ".assistant") == [MARKUP * 50]
            and browser.find_element("id", "send").is_displayed()
        )
    )
    assert texts(browser, ".user") == ["<i>a</i>"]
    assert texts(browser, "img, b, i") == [] and browser.title == "tilefuse"

    say(browser, "More")
    wait_until(lambda: "maximum context length" in texts(browser, "#problem")[0])
    assert browser.find_element("id", "text").get_property("value") == "More"
    requests = [
        request for request in requests_of(browser) if not request["url"].startswith(("data:", "chrome"))
    ]
    assert all(request["url"].startswith(server.url + "/") for request in requests)
    assert [one["content"] for one in json.loads(requests[-1]["postData"])["messages"]] == [
        "<i>a</i>",
        MARKUP * 50,
        "More",
    ]

    browser.find_element("id", "clear").click()
    assert texts(browser, "main p") == []


def test_the_stop_button_frees_the_server(browser, tiny_plan, tmp_path):
    folder = save_tokenizer(
        tmp_path, {"generation_config.json": {"suppress_tokens": list(range(97))}}, chat_template=TEMPLATE
    )
    with serving(tiny_plan, "--tokenizer", folder) as server:
        browser.get(server.url)
        say(browser, "Hi")
        wait_until(lambda: any(texts(browser, ".assistant")))
        browser.find_element("id", "stop").click()
        server.wait_until_idle()
        assert browser.find_element("id", "send").is_displayed() and texts(browser, "#problem") == [""]
