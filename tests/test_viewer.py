"""The attention page, driven in a real browser."""

import shutil
import xml.etree.ElementTree as xml
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import bert
import llama
from eventlens import viewer

TEXT = "Ann </script><img src=x onerror=alert(1)> {{ 6*7 }} & left."


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_page_with_the_mouse_and_the_keyboard(browser, bert_py, llama_py, encoder, chat_model, kind):
    if kind == "bert":
        found = bert_py("--attention", TEXT, "--model", encoder, "--dtype", "float32")
        tokens, weights = bert.Bert.from_pretrained(encoder).attention(
            bert.Tokenizer.from_pretrained(encoder), TEXT
        )
    else:
        found = llama_py("--attention", TEXT, "--model", chat_model, "--dtype", "float32")
        tokens, weights = llama.Llama.from_pretrained(chat_model).attention(llama.Tokenizer(chat_model), TEXT)
    page, trouble = browser.new_page(), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on(
        "request", lambda request: request.url.startswith(("http", "file")) and trouble.append(request.url)
    )
    page.goto(address := Path(found["page"]).resolve().as_uri())
    page.wait_for_selector("#cross", state="attached")

    def shows(layer, head, token):
        assert page.inner_text("#name") == f"Layer {layer + 1}, head {head + 1}"
        for side, expected in [("from", weights[layer, head, token]), ("to", weights[layer, head, :, token])]:
            shown = page.eval_on_selector_all(f"#{side} span", "spans => spans.map(span => +span.title)")
            np.testing.assert_allclose(shown, expected, atol=0.005)

    assert found["tokens"] == tokens and page.locator("#heads canvas").count() == weights[..., 0, 0].size
    assert [text.strip() for text in page.locator("#from span").all_text_contents()] == [
        t.strip() for t in tokens
    ]
    page.click("[title='Layer 1, head 3']")
    page.hover("#from span:nth-child(6)")
    shows(0, 2, 5)
    for key in ("ArrowDown", "ArrowLeft", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    shows(1, 1, 6)
    with page.expect_download() as saved:
        page.click("#save")
    assert [text.text for text in xml.parse(saved.value.path()).findall("{*}text")][:-2:2] == tokens
    assert trouble == [address]


def test_the_first_token_in_and_out_of_the_scale_in_a_notebooks_frame(browser):
    page = browser.new_page()
    page.set_content(viewer.view(["</script>", 'b"'], [[[[1, 0], [0.8, 0.2]]]])._repr_html_())
    frame = page.frame_locator("iframe")
    assert "full red 0.20" in frame.locator("#map svg").text_content()
    frame.locator("#skip").uncheck()
    assert "full red 1.00" in frame.locator("#map svg").text_content()


def test_what_cannot_be_shown_is_refused(bert_py, llama_py, encoder, chat_model):
    for command, model in [(bert_py, encoder), (llama_py, chat_model)]:
        assert "limit is 512" in command.refuses("--attention", "a " * 600, "--model", model)
        assert "empty" in command.refuses("--attention", " ", "--model", model)
    for weights in (np.ones((1, 2, 2)), np.full((1, 1, 2, 2), np.nan), np.full((1, 1, 2, 2), 3.0)):
        with pytest.raises(ValueError, match="weights from 0 to 1"):
            viewer.view(["a", "b"], weights)
