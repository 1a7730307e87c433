"""examples/web in Chromium, drawn on with a mouse and with a finger."""

import math
import re
import runpy
import shutil
from pathlib import Path

import pytest
from javascript import browser_on

pytestmark = pytest.mark.emulated

EXAMPLE = Path(__file__).parents[1] / "examples" / "web"
RING = [[(math.cos(i / 2), math.sin(i / 2)) for i in range(14)]]
CROSS = [[(-1, -1), (1, 1)], [(1, -1), (-1, 1)]]
ZIGZAG = [[(-1, -1), (1, -1), (-1, 1), (1, 1)]]


def draw(page, symbol, width, height, by_touch=False):
    (pad := page.locator("#pad")).scroll_into_view_if_needed()
    box, session = pad.bounding_box(), page.context.new_cdp_session(page)
    for stroke in symbol:
        points = [
            {
                "x": box["x"] + box["width"] * (0.5 + width * x),
                "y": box["y"] + box["height"] * (0.5 + height * y),
            }
            for x, y in stroke
        ]
        if by_touch:
            moves = [("touchMove" if i else "touchStart", [at]) for i, at in enumerate(points)]
            for kind, touches in [*moves, ("touchEnd", [])]:
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
        else:
            page.mouse.move(**points[0])
            page.mouse.down()
            for point in points[1:]:
                page.mouse.move(**point)
            page.mouse.up()


def test_a_person_teaches_three_symbols(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build"))
    runpy.run_path(str(EXAMPLE / "export.py"))["main"](tmp_path / "build")
    symbols = RING, CROSS, ZIGZAG
    with browser_on(tmp_path, has_touch=True) as page:
        page.evaluate("let n = 1; Math.random = () => (n = (n * 48271) % 2147483647) / 2147483647")
        for letter, symbol in zip("ABC", symbols, strict=True):
            for by_touch, sides in (False, (0.3, 0.35)), (True, (0.25, 0.2)):
                draw(page, symbol, *sides, by_touch)
                page.click(f"text=Add to {letter}")
        page.click("#train")
        status = page.wait_for_selector("text=Step 200", timeout=120_000).text_content()
        assert float(re.search(r"loss (\S+)", status)[1]) < 0.1

        for i, symbol in enumerate(symbols):
            page.click("#clear")
            draw(page, symbol, 0.2, 0.26)
            assert int(page.locator("output").nth(i).text_content().removesuffix("%")) > 80
        page.screenshot(path=tmp_path / "page.png")
