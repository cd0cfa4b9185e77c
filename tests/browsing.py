"""Driving the gateway's page in a browser."""

import base64
import io
import os
from contextlib import contextmanager

import numpy as np
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

from builders.web_gateway import PASSWORD, chromium
from support import program

PATIENCE_MS = 90_000
SIZES = {"phone": (390, 800), "tablet": (820, 1180), "desk": (1440, 900)}


@contextmanager
def checked_page():
    """It fails the test on a script's error, or a request to anywhere but loopback."""
    program("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        context = browser.new_context(viewport={"width": 1440, "height": 900})
        context.set_default_timeout(PATIENCE_MS)
        page, problems, hosts = context.new_page(), [], set()
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].partition(":")[0]))
        yield page
        # The browser itself logs each request that is refused.
        assert not (
            errors := [t for t in problems if not t.startswith("Failed to load resource")]
        ), errors
        assert hosts == {"127.0.0.1"}


def enter(page, gateway, name, *scopes):
    """Give the browser the session of a new person, and return that person's client."""
    client = gateway.person(name, *scopes)
    page.context.add_cookies(
        [{"name": n, "value": v, "url": gateway.url} for n, v in client.cookies.items()]
    )
    return client


def look(page, name):
    """Check a screen at three sizes. PANDFOG_SCREENSHOTS names a folder for pictures of it."""
    for size, (width, height) in SIZES.items():
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("PANDFOG_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{size}.png")
    violations = Axe().run(page).response["violations"]
    serious = [v for v in violations if v["impact"] in ("serious", "critical")]
    assert not [(v["id"], v["nodes"][0]["html"]) for v in serious]


def type_in(page, *values):
    """By keyboard alone."""
    expect(page.locator("form input").first).to_be_focused()
    for value, key in zip(values, ("Tab", "Enter"), strict=True):
        page.keyboard.type(value)
        page.keyboard.press(key)


def sign_in(page, name):
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    type_in(page, name, PASSWORD)


def pixels_of(canvas):
    encoded = canvas.evaluate("c => c.toDataURL()").partition(",")[2]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))


def _fitted(page, view):
    """The axial pane's box, and the scale and centre that fit the body into it."""
    box, body = (
        page.evaluate("document.querySelector('.axial .stage').getBoundingClientRect().toJSON()"),
        np.array(view["body"][1:]),
    )
    size, spacing_mm = np.rint([box["height"], box["width"]]), np.array(view["spacing_mm"][1:])
    scale = spacing_mm * min(size / (np.ptp(body, axis=1) * spacing_mm))
    return np.array([box["y"], box["x"]]), size, scale, body.mean(axis=1) - 0.5


def voxels_at(page, view, pixels):
    """The row and column that each of the axial pane's pixels should show."""
    _, size, scale, middle = _fitted(page, view)
    return middle + (pixels + 0.5 - size / 2) / scale


def place_of(page, view, voxel):
    """Where on the page a row and column should be, as x and y."""
    corner, size, scale, middle = _fitted(page, view)
    return (corner + size / 2 + (voxel - middle) * scale)[::-1].tolist()
