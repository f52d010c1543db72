import base64
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from .harness import PAUSE, wait_until
from .pictures import SEES, described, noise, saved

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


class Page:
    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        browser.execute_cdp_cmd("Storage.clearDataForOrigin", {"origin": server.url, "storageTypes": "indexeddb"})
        browser.get(server.url)

    def find(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)[-1]

    def paste(self, selector, text, last_key):
        """Far quicker than typing, which draws the page for every key."""
        field = self.find(selector)
        self.browser.execute_script("arguments[0].focus(); arguments[0].select()", field)
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})
        field.send_keys(last_key)

    def set(self, name, value):
        if not self.find("#settings").is_displayed():
            self.find("#toggle-settings").click()
        self.paste(f"[name={name}]", str(value), Keys.TAB)

    def send(self, text, reply):
        seed = self.server.script(reply)
        self.set("seed", seed)
        self.paste("#prompt", text, Keys.ENTER)
        return self.server.folder / f"{seed}.prompt"

    def hand_over(self, event, data, media_type="image/png"):
        """Pastes or drops a file."""
        script = """
            const [type, bytes, mediaType] = arguments;
            const files = new DataTransfer();
            files.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], "f", {type: mediaType}));
            document.dispatchEvent(type === "paste" ? new ClipboardEvent(type, {clipboardData: files})
                                                    : new DragEvent(type, {dataTransfer: files}));"""
        self.browser.execute_script(script, event, base64.b64encode(data).decode(), media_type)

    def count(self, selector):
        return len(self.browser.find_elements(By.CSS_SELECTOR, selector))

    def wait_for(self, selector, text):
        def is_shown():
            return any(text in last.text for last in self.browser.find_elements(By.CSS_SELECTOR, selector)[-1:])

        wait_until(is_shown, pause=0.1)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("chromium and chromium-driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1000,900"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--no-proxy-server")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def test_a_conversation(browser, server, tmp_path):
    page = Page(browser, server)
    page.wait_for("#model", "scripted")
    page.set("system", "Answer in a few words, and show code where it helps.")
    page.send("How do I print in C?", 'A short example will do.\n</think>\n\nLike this:\n```c\nputs("hi");\n```\nDone.')
    page.wait_for("footer", "tok/s")
    assert page.find(".content pre").text == 'puts("hi");'
    assert not page.find(".reasoning").is_displayed()
    page.find("summary").click()
    assert page.find(".reasoning").text == "A short example will do."

    prompt = page.send(HOSTILE, f"{HOSTILE}\n</think>\n\n{HOSTILE}")
    page.wait_for("footer", "prompt tokens cached")
    assert " 0 of " not in page.find("footer").text
    assert all(text in prompt.read_text() for text in ("Answer in a few words", "print in C?", "Done."))
    assert page.find(".user").text == page.find(".content").text == HOSTILE
    assert browser.find_elements(By.CSS_SELECTOR, "#log img, #log script") == []
    assert browser.title == "Lockstep"
    assert browser.get_log("browser") == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(url.startswith(server.url) for url in loaded)
    browser.save_screenshot(tmp_path / "chat.png")


def test_text_streams_and_stop_ends_the_work(browser, server):
    page = Page(browser, server)
    page.send("Go", "</think>So far" + PAUSE * 6000)
    page.wait_for(".content", "So far")
    assert server.metrics()["running_sequences"] == 1
    page.find("#stop").click()
    page.wait_for("footer", "stopped")
    server.wait_until_idle()
    page.find("#clear").click()
    assert "So far" not in page.find("#log").text


def test_a_key_is_asked_for_and_an_error_loses_no_text(browser, start_scripted):
    with start_scripted(keys="page-key", context=64) as server:
        page = Page(browser, server)
        page.wait_for("#model", "API key")
        page.set("key", "page-key")
        page.wait_for("#model", "scripted")
        page.send("x" * 64, "")
        page.wait_for("footer.error", "maximum context length")
        assert page.find("#prompt").get_property("value") == "x" * 64


def test_images_are_pasted_or_dropped_and_outlast_a_reload(browser, start_scripted):
    pasted, dropped, unwanted = (saved(noise(seed=seed)) for seed in range(3))
    with start_scripted(**SEES) as server:
        page = Page(browser, server)
        page.wait_for("#model", "scripted")
        for count, (event, data) in enumerate([("paste", pasted), ("drop", dropped), ("drop", unwanted)], 1):
            page.hand_over(event, data)
            wait_until(lambda count=count: page.count("#attachments img") == count)
        page.find("#attachments button").click()
        page.hand_over("drop", b"%PDF", "application/pdf")
        page.wait_for("#attachments", "not a PNG")
        page.send("What are these?", "Hm.</think>Noise, twice.")
        page.wait_for("footer", "prompt tokens cached")

        browser.refresh()
        page.wait_for(".content", "Noise, twice.")
        assert (page.count(".user img"), page.find(".user img").get_property("naturalWidth")) == (2, 37)
        prompt = page.send("Sure?", "</think>Yes.")
        page.wait_for(".content", "Yes.")
        assert f"user\n{described(pasted)}{described(dropped)}What are these?" in prompt.read_text()

        page.find("#clear").click()
        page.send("Afresh", "</think>Hello.")
        page.wait_for("footer", "prompt tokens cached")
        browser.refresh()
        page.wait_for(".content", "Hello.")
        assert page.count("article") == 2


def test_a_model_that_does_not_see_says_so(browser, server):
    page = Page(browser, server)
    page.wait_for("#model", "scripted")
    page.hand_over("paste", saved(noise()))
    page.wait_for("#attachments", "does not read images")
    assert not page.find("#attach").is_displayed()
