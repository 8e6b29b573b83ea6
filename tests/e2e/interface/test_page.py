"""The page in headless Chromium. Screenshots go to OVSWAP_SCREENSHOTS, if that is set."""

import contextlib
import io
import json
import os
import re
import shutil
import time
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import models, tiny
from support.classifier_inputs import encoded, photograph
from support.hub import local_hub
from support.server import ONLY_ON_REQUEST, Server, ask, needs_parking
from support.tensor_models import adder

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"
KEY, PLAIN_KEY = "sésame", "not-an-admin"

pytestmark = [
    pytest.mark.skipif(not BROWSER, reason="needs Chromium"),
    needs_parking,
    pytest.mark.starts_first,
]
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def serving(small, **settings):
    with models.scratch_folder() as home, local_hub({"org/new": small}, home / "hf") as hub:
        voices = models.linked_copy(tiny.speech(), home / "speech") / "voices"
        voices.mkdir()
        np.ones(512, np.float32).tofile(voices / "ada.bin")
        paths = {
            "chat": small,
            "embed": models.pulled(models.EMBEDDER),
            "rerank": models.pulled(models.RERANKER),
            "sentiment": models.pulled(models.SENTIMENT),
            "entities": models.pulled(models.ENTITY_FINDER),
            "pictures": models.pulled(models.PICTURE_CLASSIFIER),
            "whisper": models.pulled(models.WHISPER),
            "vision": tiny.qwen_vision(),
            "speech": voices.parent,
            "draw": tiny.diffusion(),
            MARKUP: adder(home / "sums", 1),
        }
        entries = {name: {"path": path} for name, path in paths.items()}
        config = {"maxResident": 1, "memoryBudget": "2GiB", "models": entries}
        config |= {"apiKeys": [PLAIN_KEY], "adminKeys": [KEY], **settings}
        with Server(home, config=config, environment=hub.environment) as server:
            server.hub = hub
            server.http.headers = {"x-api-key": KEY.encode()}
            yield server


@pytest.fixture(scope="module")
def server(small):
    with serving(small) as server:
        yield server


@pytest.fixture
def cold_server(small):
    """For a test of which models are loaded."""
    with serving(small, **ONLY_ON_REQUEST) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so neither the browser nor the page can reach anything outside.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=BROWSER, args=[rules])


@contextlib.contextmanager
def watched_page(browser, server):
    page = browser.new_page(base_url=server.url, viewport={"width": 1200, "height": 900})
    problems = []
    page.on("pageerror", problems.append)
    page.on("dialog", lambda d: d.accept() if d.type == "confirm" else problems.append(d))
    page.on("console", lambda m: "Content Security Policy" in m.text and problems.append(m.text))
    page.on(
        "request", lambda r: r.url.startswith((server.url, "data:", "blob:")) or problems.append(r)
    )
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server) as page:
        yield page


@pytest.fixture
def cold_page(browser, cold_server):
    with watched_page(browser, cold_server) as page:
        yield page


def enter(page, view, key=KEY):
    page.goto(f"/ui/{view}")
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def capture(page, name):
    if folder := os.environ.get("OVSWAP_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def state_of(page, model):
    return page.locator("#model-rows tr", has=page.get_by_text(model, exact=True)).locator(".state")


def test_it_lists_the_models_and_chats_with_no_error_in_the_console(
    browser, serve, tiny_chat, home
):
    entries = {"chat": {"path": tiny_chat}, MARKUP: {"path": adder(home / "sums", 1)}}
    server, errors = serve(config={"models": entries}), []
    with watched_page(browser, server) as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto("/ui/models")
        for model in entries:
            expect(state_of(page, model)).to_be_visible()
        page.get_by_role("link", name="Playground").click()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Most tokens").fill("4")
        page.get_by_label("Message", exact=True).fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".message.assistant")).to_contain_text("first token in")
        expect(page.locator(".answer")).not_to_be_empty()
        page.get_by_role("link", name="Models").click()
        expect(state_of(page, "chat")).to_have_text("resident")
    assert errors == []


@pytest.mark.long
def test_models_are_managed_by_keyboard_behind_a_key(cold_page):
    page = cold_page
    enter(page, "models", "wrong")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    page.get_by_label("Key", exact=True).fill(KEY)
    page.keyboard.press("Enter")
    page.get_by_label("Load chat", exact=True).focus()
    page.keyboard.press("Enter")
    expect(state_of(page, "chat")).to_have_text("resident")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(state_of(page, "chat")).to_have_text("parked")
    expect(page.get_by_label("Park chat")).to_be_focused()
    for button, model, state in (
        ("Pin", "embed", "resident, pinned"),
        ("Unpin", "embed", "resident"),
        ("Load", MARKUP, "resident"),
    ):
        page.get_by_label(f"{button} {model}", exact=True).click()
        expect(state_of(page, model)).to_have_text(state)
    expect(page.locator("#evictions")).to_contain_text(f"embed parked: {MARKUP} needs the room")
    expect(page.locator(".bar span")).to_have_text(["chat", "embed", MARKUP])
    expect(page.locator(".lane .track")).to_have_count(3)
    page.get_by_label(f"Unload {MARKUP}").click()
    expect(state_of(page, MARKUP)).to_have_text("cold")
    capture(page, "models")


@pytest.mark.long
def test_a_pull_shows_its_progress_and_is_then_served(cold_page, cold_server):
    page, server = cold_page, cold_server
    server.hub.flowing.clear()
    enter(page, "models")
    for name in "../x", "org/absent", "org/new":
        page.get_by_label("Hub id").fill(name)
        page.keyboard.press("Enter")
        expect(
            page.locator("#failure, #pulls").filter(has_text="ORG/NAME" if name == "../x" else name)
        ).to_be_visible()
    expect(page.locator("#pulls")).to_contain_text("org/absent: failed")
    expect(page.locator("#pulls")).to_contain_text("openvino_model.bin")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile(r"\d+"))
    capture(page, "pull")
    server.hub.flowing.set()
    expect(state_of(page, "org/new")).to_have_text("cold")
    expect(page.locator("#failure")).to_be_hidden()
    expect(page.get_by_label("Remove chat")).to_be_hidden()
    page.get_by_label("Remove org/new").click()
    expect(state_of(page, "org/new")).to_have_count(0)
    assert not (server.config_file.parent / "models/org/new").exists()


@pytest.mark.long
def test_markdown_is_rendered_but_html_stays_text_and_the_chat_outlives_a_reload(page):
    reply = (
        f"- one\n- **two**\n\n```html\n<b>x</b>\n```\n{MARKUP} ![a](//b/c) [d](javascript:alert(1))"
    )
    chunk = json.dumps({"choices": [{"delta": {"content": reply}}]})
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    page.set_viewport_size({"width": 360, "height": 740})
    enter(page, "playground")
    page.get_by_label("Temperature").fill("0.3")
    page.get_by_label("Message", exact=True).fill("A list and some code, please.")
    page.keyboard.press("Enter")
    for _ in "fresh", "reloaded":
        expect(page.locator(".answer li")).to_have_text(["one", "two"])
        expect(page.locator(".answer pre")).to_have_text("<b>x</b>")
        expect(page.locator(".answer")).to_contain_text(f"{MARKUP} ![a](//b/c) d")
        assert page.locator(".answer :is(img, b, [href])").count() == 0
        expect(page.get_by_label("Temperature")).to_have_value("0.3")
        capture(page, "markdown")
        page.reload()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "<b>x</b>\n"
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_text("This server needs an API key")).to_be_visible()
    expect(page.locator(".message")).to_have_count(0)


@pytest.mark.long
def test_a_load_is_shown_while_it_lasts_and_a_wake_is_timed(page, server):
    server.change("unload", "chat")
    enter(page, "playground")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("2")
    for state, turn in ("Loading chat", 0), ("first token", 1):
        page.get_by_label("Message", exact=True).fill("Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant").nth(turn)).to_contain_text(state)
        expect(page.locator(".assistant").nth(turn)).to_contain_text("prompt tokens cached")
        server.change("park", "chat")
    page.get_by_role("link", name="Activity").click()
    switch = page.locator("[data-label=Switch]").first
    expect(switch).to_have_text(re.compile(r"[1-9].* m?s"))


@pytest.mark.long
def test_an_empty_store_broken_models_a_refused_reload_and_a_restart_are_shown(
    browser, serve, tiny_chat, home
):
    server = serve(config={})
    with browser.new_page(base_url=server.url) as page:
        page.goto("/ui/models")
        expect(page.get_by_text("There is no model yet. Pull one below")).to_be_visible()
        weights = models.linked_copy(tiny_chat, home / "models/org/cut") / "openvino_model.bin"
        weights.unlink(), weights.write_bytes(bytes(1000))
        embedder = models.linked_copy(models.pulled(models.EMBEDDER), home / "embedder")
        shutil.rmtree(embedder / "1_Pooling")
        embedder.rename(home / "models/org/embedder")
        expect(page.locator("#model-rows")).to_contain_text("openvino_model.bin is damaged")
        expect(page.locator("#model-rows")).to_contain_text("Set 'pooling' to cls, mean or last")

        page.get_by_role("link", name="Logs").click()
        page.get_by_label("Source").select_option("org/cut")
        expect(page.locator("#log")).to_contain_text("pull the model again")
        page.get_by_label("Source").select_option("")
        server.write_config({"maxResident": "many"})
        server.http.post("/v1/config/reload")
        expect(page.locator("#reload")).to_contain_text(re.compile("was refused.*maxResident"))
        expect(page.locator("#log")).to_contain_text("Keeping the last good config")

        server.stop()
        shutil.copytree(home / "models/org/cut", home / "models/org/also-cut")
        with Server(home, "serve", port=server.port):
            expect(page.locator("#log")).to_contain_text("org/also-cut cannot be loaded")
            expect(page.locator("#log")).not_to_contain_text("Keeping the last good config")


@pytest.mark.long
def test_recording_and_the_log_ask_for_an_admin_key(page):
    enter(page, "activity", PLAIN_KEY)
    expect(page.get_by_text("Only an admin key can record")).to_be_visible()
    expect(page.get_by_label("Record prompts")).to_be_disabled()
    page.get_by_role("link", name="Logs").click()
    expect(page.get_by_text("so it needs an admin key")).to_be_visible()
    expect(page.locator("#offline")).to_be_hidden()
    page.locator("#logs").get_by_role("button", name="Enter one").click()
    page.get_by_label("Key", exact=True).fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#log")).to_contain_text("Memory budget")
    page.get_by_role("link", name="Activity").click()
    expect(page.get_by_label("Record prompts")).to_be_enabled()


@pytest.mark.long
def test_chat_streams_and_shows_in_the_activity_and_the_logs(page, server):
    enter(page, "activity")
    page.get_by_label("Record prompts").check()
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("24")
    question = f"Repeat this: {MARKUP}"
    page.get_by_label("Message", exact=True).fill(question)
    page.keyboard.press("Enter")
    body = {"model": "chat", "messages": ask(question), "max_tokens": 24, "temperature": 0}
    expect(page.locator(".message.assistant")).to_contain_text("first token in")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    expected = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    expect(page.locator(".message.assistant")).to_contain_text(re.compile(r"a second, \d+ of \d+"))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy", exact=True).click()
    assert page.evaluate("navigator.clipboard.readText()") == expected["content"]
    assert "<" in expected["content"] and page.locator("#messages img").count() == 0
    capture(page, "chat")

    endless = {**body, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=endless) as reply:
        page.get_by_role("link", name="Activity").click()
        row = page.locator("#request-rows tr").first
        expect(row.get_by_role("button")).to_be_visible()  # Until then, it is an older request's.
        expect(row.locator("[data-label='Tokens/s']")).to_have_text(re.compile(r"\d"))
        row.get_by_text("Prompt", exact=True).click()
        expect(row.locator("pre")).to_contain_text(question)
        capture(page, "activity")
        row.get_by_role("button").click()
        assert b"cancelled at the server" in reply.read()
    page.get_by_label("Record prompts").uncheck()
    expect(row.locator("details")).to_be_hidden()

    page.get_by_role("link", name="Logs").click()
    page.get_by_label("Source").select_option("embed")
    server.http.post("/v1/embeddings", json={"model": "embed", "input": "a"})
    expect(page.locator("#log")).to_contain_text("embed: /v1/embeddings 200")
    expect(page.locator("#log")).not_to_contain_text("/v1/chat/completions")


@pytest.mark.long
def test_each_task_has_a_form(page):
    enter(page, "playground")

    def run(model, fields, result):
        page.locator("#play-model").select_option(model)
        for label, value in fields.items():
            box = page.locator("#task-fields").get_by_label(label)
            box.fill(value) if isinstance(value, str) else box.set_input_files(value)
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#task-result").locator(result)).to_be_visible()
        return page.locator("#task-result").inner_text()

    assert "384 dimensions" in run("embed", {"Texts": "A cat\nA kitten"}, "pre")
    ranked = run("rerank", {"Query": "A pet", "Documents": "Tax law\nDogs are pets"}, "pre")
    assert ranked.index("Dogs") < ranked.index("Tax")
    assert "1.000  POSITIVE" in run("sentiment", {"Text": "A delight."}, "pre")
    assert "LOC  Lisbon" in run("entities", {"Text": "She lives in Lisbon."}, "pre")
    palace = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(photograph("china"))}
    assert run("pictures", {"Image": palace}, "pre").splitlines()[0].endswith("palace")
    assert run(MARKUP, {"x (FP32": "[[1, 2]]"}, "pre") == "[[2,3]]"
    assert "expected x" in run(MARKUP, {"x (FP32": "[1]"}, "small")
    with wave.open(sound := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    recording = {"name": "a.wav", "mimeType": "audio/wav", "buffer": sound.getvalue()}
    run("whisper", {"Recording": recording}, "pre")
    run("speech", {"Text": "Hello."}, "audio")
    run("draw", {"Prompt": "A cat", "Size": "64x64", "Steps": "1"}, "img")

    Image.new("RGB", (56, 56), "teal").save(picture := io.BytesIO(), "PNG")
    page.locator("#play-model").select_option("vision")
    expect(page.get_by_label("Images", exact=True)).to_be_enabled()
    page.get_by_label("Images", exact=True).set_input_files(
        {**recording, "mimeType": "image/png", "buffer": picture.getvalue()}
    )
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("4")
    page.get_by_label("Message", exact=True).fill("What is this?")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["messages"][0]["content"][0]["type"] == "image_url"
    expect(page.locator(".answer")).not_to_be_empty()


@pytest.mark.long
def test_it_fits_a_phone_in_both_themes(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    enter(page, "models")
    expect(state_of(page, "chat")).to_be_visible()
    for view in "Models", "Activity", "Logs", "Playground":
        with page.expect_response("**/api/models"):
            page.get_by_role("link", name=view).click()
        page.wait_for_timeout(300)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        capture(page, f"phone-{view}")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 248)")


@pytest.mark.long
def test_the_api_page_works_offline(page):
    page.emulate_media(color_scheme="dark")
    page.goto("/docs")
    expect(page.locator("html")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_text("/v1/chat/completions", exact=True).click()
    expect(page.locator(".body-param__example")).to_contain_text("messages")
    capture(page, "docs")


@pytest.mark.long
def test_the_timeline_says_what_was_loaded_ahead_and_how_often_that_was_right(
    browser, serve, tiny_chat, other_tiny_chat
):
    entries = {"a": {"path": tiny_chat}, "b": {"path": other_tiny_chat}}
    server = serve(config={"maxResident": 1, "models": entries})
    for name in "ab" * 7:
        server.say(name, max_tokens=1)
        time.sleep(1)
    with browser.new_page(base_url=server.url) as page:
        page.goto("/ui/models")
        expect(page.locator("#evictions")).to_contain_text(re.compile(r"woken ahead: \d+% likely"))
        expect(page.locator("#guesses")).to_have_text(
            re.compile(r"was right [1-9]\d* of \d+ times")
        )
