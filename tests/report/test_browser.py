"""The page in a real browser. It needs `chromium` on the PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.reporting import chats, command, png, wav
from tests.support import write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

NO_NETWORK = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKUP = "\"'></title></style><script>window.ran=1</script><u class=ours>{{ 7*7 }}&amp;"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" class="ours"><rect width="9" height="9"/></svg>'


def check_layout(page):
    for width in 1280, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).length"
        assert page.locator(".box").evaluate_all(overflowing) == 0


def check_media_and_text(page):
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [900] * 3
    play = """async clip => {
        await clip.play();
        await new Promise(resolve => clip.onended = resolve);
        return clip.duration;
    }"""
    page.locator("h1").click()  # A browser plays nothing before the user has clicked.
    assert page.locator("audio").first.evaluate(play) == pytest.approx(0.1)
    card = page.locator(".card").first.inner_text()
    assert card.count(MARKUP) == 5 and "<svg" in card and r"a\u202eb" in card
    for place in ".schema", ".charts", ".versions":
        assert MARKUP in page.locator(place).inner_text()


def check_batches_and_chats(page):
    assert page.locator(".tokens .trained").first.inner_text() == f"{MARKUP}<|im_end|>"
    assert page.locator(".step").last.locator(".filler").count() == 1
    page.set_viewport_size({"width": 1280, "height": 800})
    row = page.locator(".row").first
    piece = row.locator(".piece").first
    tokens = int(piece.get_attribute("title").split()[-2])
    drawn = piece.bounding_box()["width"] / row.bounding_box()["width"]
    assert drawn == pytest.approx(tokens / 512, abs=0.01)
    first, second = (each.bounding_box() for each in page.locator(".periods > div > div").all())
    assert first["height"] / second["height"] == pytest.approx(2, abs=0.05)


def test_pages_work_offline_fit_any_screen_and_keep_text_as_text(tmp_path):
    record = {
        MARKUP: MARKUP,
        "image": {"bytes": png(900, 20), "path": MARKUP},
        "audio": wav(0.1),
        "svg": SVG,
        "messages": [{"role": MARKUP, "content": MARKUP}],
        "w" * 300: "w" * 3000,
        "turned": "a\u202eb",
    }
    write(tmp_path / "media", [record] * 3, version=MARKUP)
    assert command(tmp_path / "media", "-o", tmp_path / "media.html") == 0
    sources = [chats(tmp_path / name, [("Hi", MARKUP)] * 36) for name in ("a", "<u class=ours>")]
    options = "--weight 2 --weight 1 --size 45 --world-size 4 --batch-size 2 --seq-len 512"
    assert command(*sources, "-o", tmp_path / "mix.html", *options.split()) == 0

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK)
        page, requests, faults = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        for name, check in ("media", check_media_and_text), ("mix", check_batches_and_chats):
            page.goto(url := (tmp_path / f"{name}.html").as_uri())
            assert page.locator("script, .ours").count() == 0 and not page.evaluate("window.ran")
            check_layout(page)
            check(page)
            assert [each for each in requests if not each.startswith("data:")] == [url]
            requests.clear()
        assert faults == []
