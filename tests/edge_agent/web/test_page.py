import base64
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

from builders.web_gateway import PASSWORD, chromium
from pandfog.image.segments import RIGHT_LUNG
from pandfog.process.children import free_port
from pandfog.scans import read_scan
from support import program

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("web")]
PATIENCE_MS = 120_000


@pytest.fixture
def page():
    """It fails the test on a console error, a dialog of a script's, or a request to any other
    place.
    """
    program("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with chromium() as browser:
        page, problems, origins = (
            browser.new_page(viewport={"width": 1440, "height": 900}),
            [],
            set(),
        )
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        assert (problems, len(origins)) == ([], 1)


def look(page, name):
    """PANDFOG_SCREENSHOTS names a folder for pictures of each screen, at a desk's size and a
    tablet's.
    """
    for size, (width, height) in (("tablet", (820, 1180)), ("desk", (1440, 900))):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("PANDFOG_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{size}.png")
    serious = [
        v for v in Axe().run(page).response["violations"] if v["impact"] in ("serious", "critical")
    ]
    assert not [(v["id"], v["nodes"][0]["html"]) for v in serious]


def type_in(page, *values):
    """By keyboard alone."""
    expect(page.locator("form input").first).to_be_focused()
    for value, key in zip(values, ("Tab", "Enter"), strict=True):
        page.keyboard.type(value)
        page.keyboard.press(key)


def test_a_clinician_tries_it_out(page, chest, chest_result, tmp_path):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "pandfog_cli",
        "up",
        "--port",
        str(port),
        "--data",
        tmp_path / "data",
        "--workers",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            url, first = (up.stdout.readline().split()[-1] for _ in range(2))
            page.goto(url)
            expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
            look(page, "sign-in")
            type_in(page, "admin", first)
            expect(page.get_by_role("heading", name="Choose a password")).to_be_visible()
            type_in(page, first, PASSWORD)
            page.locator("input[webkitdirectory]").set_input_files(chest)
            expect(page.get_by_role("heading", name="Under way")).to_be_visible()
            expect(page.get_by_text("Grade 1")).to_be_visible()
            page.get_by_role("region", name="Results").get_by_role("link").press("Enter")
            expect(page.locator("canvas[data-slice]")).to_have_count(3)
            look(page, "chest")

            canvas = page.locator(".axial canvas")
            start = int(canvas.get_attribute("data-slice"))
            canvas.hover()
            page.mouse.wheel(0, -100)
            expect(canvas).to_have_attribute("data-slice", str(start + 1))
            page.get_by_role("slider", name="Slice, by involvement").click()
            page.get_by_label("Overlay").fill("1")
            page.get_by_role("button", name="Whole image").click()
            page.get_by_role("slider", name="axial slice").press("ArrowUp")
            index = page.get_by_role("slider", name="axial slice").input_value()
            assert 55 < int(index) < 75
            expect(canvas).to_have_attribute("data-slice", index)
            drawn = Image.open(
                io.BytesIO(
                    base64.b64decode(canvas.evaluate("c => c.toDataURL()").partition(",")[2])
                )
            )
            rows, columns = np.nonzero(
                abs(np.asarray(drawn, int)[..., :3] - RIGHT_LUNG.colour).max(axis=-1) < 30
            )
            right = read_scan(chest).geometry.to_axial(chest_result.lungs.T)[int(index)] == 1
            assert len(rows) > 500
            assert right[rows // 2, columns // 2].mean() > 0.95
            assert columns.mean() < drawn.width / 2

            with page.expect_download() as download:
                page.get_by_role("link", name="Download report").click()
            assert "Grade 1" in download.value.path().read_text("utf-8")
            page.get_by_role("link", name="Fleet").click()
            expect(page.get_by_role("cell", name="worker-1: 8")).to_be_visible()
            look(page, "fleet")
            page.get_by_role("link", name="Administration").click()
            expect(page.get_by_role("cell", name="viewed images")).to_be_visible()
            look(page, "administration")
            page.goto("about:blank")
        finally:
            up.terminate()
    assert up.returncode == 0


def test_names_stay_text_and_out_of_addresses(page, gateway, client, done, zipped, phantom):
    page.context.add_cookies(
        [
            {"name": n, "value": v, "url": gateway.url}
            for n, v in gateway.person("reader", "read", "submit").cookies.items()
        ]
    )
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(gateway.url)
    scans = {
        "later.zip": zipped(PatientID="first", StudyDate="20260310", StudyInstanceUID="2.25.3"),
        "short.zip": zipped(
            phantom[0][..., 12:26], PatientName="Short^Scan", StudyInstanceUID="2.25.4"
        ),
    }
    page.locator("input[multiple]").set_input_files(
        [{"name": n, "mimeType": "application/zip", "buffer": b} for n, b in scans.items()]
    )
    expect(page.get_by_role("cell", name="2026-03-10")).to_be_visible()
    expect(page.get_by_role("region", name="Results").get_by_role("row").nth(1)).to_contain_text(
        "No grade"
    )
    look(page, "worklist")
    page.get_by_role("searchbox").fill("ZOË")
    expect(page.get_by_text("Short, Scan")).to_have_count(0)
    page.locator(f'a[href="#/job/{done["job"]}"]').click()
    expect(page.get_by_role("heading", level=1)).to_have_text("<img src=x onerror=alert(1)>, Zoë")
    expect(page.get_by_role("img", name="Involvement over time")).to_be_visible()
    expect(page.locator("canvas[data-slice]")).to_have_count(3)
    look(page, "phantom")
    assert not [url for url in asked if "zo" in url.lower() or "first" in url]


def test_a_new_secret_does_not_bring_back_an_account_that_was_just_removed(gateway):
    program("chromium")
    gateway.secret("leaver", "read")
    with chromium() as browser:
        page, cookies = browser.new_page(), gateway.person("boss", "admin", "read").cookies
        page.context.add_cookies(
            [{"name": n, "value": v, "url": gateway.url} for n, v in cookies.items()]
        )
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(gateway.url)
        page.get_by_role("link", name="Administration").click()
        button = page.get_by_role("row", name="leaver").get_by_role("button", name="New secret")
        button.wait_for()
        gateway.accounts.remove("leaver")
        with page.expect_response(
            lambda response: response.request.method == "POST" and "/accounts" in response.url
        ):
            button.click()
    assert gateway.accounts.get("leaver") is None
