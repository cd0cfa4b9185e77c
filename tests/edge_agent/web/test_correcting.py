"""A reader corrects and approves a result in the browser."""

import shutil
from pathlib import Path

import cc3d
import numpy as np
import pytest
from playwright.sync_api import Page, expect
from scipy import ndimage

import pandfog
from browsing import checked_page, enter, look, place_of, sign_in
from builders.web_gateway import PASSWORD, Reader, WebGateway, measured
from firefox import firefox_page
from pandfog.process.children import free_port
from pandfog.results.report import Report
from peers import orthanc
from support import cli, eventually

pytestmark = pytest.mark.slow
SCOPES = "read", "submit", "review"


def until(page, text="", selector="main"):
    """Wait for an element with this text, in either browser."""
    found = (
        f"[...document.querySelectorAll({selector!r})].some(it => it.innerText.includes({text!r}))"
    )
    eventually(lambda: page.evaluate(found))


def click(page, selector, text=""):
    until(page, text, selector)
    found = (
        f"[...document.querySelectorAll({selector!r})].find(it => it.innerText.includes({text!r}))"
    )
    page.evaluate(f"{found}.click()")


def go_to(page, index):
    slider = "document.querySelector('.axial input')"
    page.evaluate(f"Object.assign({slider}, {{value: {index}}}).dispatchEvent(new Event('input'))")
    until(page, selector=f'.axial [data-slice="{index}"]')


def paint(page, view, start, end):
    page.mouse.move(*place_of(page, view, start))
    page.mouse.down()
    page.mouse.move(*place_of(page, view, end))
    page.mouse.up()


@pytest.fixture(params=["chromium", "firefox"])
def either_page(request, tmp_path):
    with checked_page() if request.param == "chromium" else firefox_page(tmp_path) as opened:
        yield opened


def test_a_reader_corrects_a_real_chest_and_approves_it(either_page, chest, chest_result, tmp_path):
    page, is_chromium = either_page, isinstance(either_page, Page)
    geometry, port = chest_result.segmentation.geometry, free_port()
    lungs, lesions = (geometry.to_axial(m.T) for m in (chest_result.lungs, chest_result.lesions))
    pieces = cc3d.connected_components(lesions > 0, connectivity=6)
    false = pieces == np.argsort(np.bincount(pieces.ravel()))[-4]
    level = int(false.sum(axis=(1, 2)).argmax())
    inside = np.argwhere(deep(false[level]))[0]
    clear = np.argwhere(deep((lungs[80] == 2) & (lesions[80] == 0)))[0]
    scan = Path(shutil.make_archive(tmp_path / "scan", "zip", chest)).read_bytes()
    settings = {"ae_title": "PACS", "host": "127.0.0.1", "port": port, "send": ["sr"]}
    with orthanc(tmp_path, port) as pacs, WebGateway(tmp_path, pacs=settings) as gateway:
        client = gateway.person("ana", *SCOPES)
        job = measured(client, scan)["job"]
        view = client.get(f"/jobs/{job}/view").json()
        page.goto(f"{gateway.url}/#/job/{job}")
        until(page, "Sign in")
        for value, key in (("ana", "Tab"), (PASSWORD, "Enter")):
            page.keyboard.type(value)
            page.keyboard.press(key)
        until(page, selector=".sagittal [data-slice]")
        page.keyboard.press("r")
        go_to(page, level)
        page.mouse.click(*place_of(page, view, inside))
        until(page, "Unsaved edits: 1.")
        page.keyboard.press("b")
        go_to(page, 80)
        paint(page, view, clear, clear + 8)
        until(page, "Unsaved edits: 2.")
        paint(page, view, clear - 30, clear - 20)
        until(page, "Unsaved edits: 3.")
        page.keyboard.down("Control")
        page.keyboard.press("z")
        page.keyboard.up("Control")
        until(page, "Unsaved edits: 2.")
        if is_chromium:
            look(page, "correcting")
        page.reload()
        until(page, "With your edits")
        click(page, "button", "Approve")
        until(page, "Approved by ana")
        assert page.evaluate("document.querySelector('#notices').innerText") == ""

        masks = {name: tmp_path / f"{name}.nii.gz" for name in ("lungs", "lesions", "lobes")}
        for path in masks.values():
            link = page.evaluate(f"document.querySelector('a[download$=\"{path.name}\"]').href")
            path.write_bytes(client.get(link).content)
        report = Report.model_validate_json(client.get(f"/jobs/{job}/files/report.json").content)
        again = pandfog.measure(chest, **masks)
        assert (report.lungs, report.lobes, report.severity) == (
            again.report.lungs,
            again.report.lobes,
            again.report.severity,
        )
        after = geometry.to_axial(again.lesions.T)
        assert (after[false].any(), after[80, *clear]) == (False, 1)
        painted_ml = np.sum((after > 0) & (lesions == 0)) * np.prod(geometry.spacing_mm) / 1000
        assert 1 < painted_ml < 2.5
        eventually(lambda: len(pacs("/instances").json()) == 2)
        tags = [pacs(f"/instances/{i}/simplified-tags").json() for i in pacs("/instances").json()]
        assert sorted(t["VerificationFlag"] for t in tags) == ["UNVERIFIED", "VERIFIED"]
        click(page, "nav a", "Reviews")
        until(page, report.model.sha256[:12])
        if is_chromium:
            look(page, "reviews")
        page.goto("about:blank")
    if is_chromium:
        cli("cases", "-o", tmp_path / "cases", "-s", gateway.settings)
        small = (
            "--steps=2",
            "--set=training.batch=1",
            "--set=training.crop=32",
            "--set=training.augmentation=geometric",
        )
        trained = cli(
            "train",
            tmp_path / "cases/manifest.csv",
            "--from=shipped",
            "-o",
            tmp_path / "run",
            *small,
        )
        assert "Trained for 2 steps" in trained.stdout


def deep(region):
    """The pixels of a region that lie farthest from its edge."""
    distance = ndimage.distance_transform_edt(region)
    return distance == distance.max()


@pytest.mark.xdist_group("web")
def test_an_edit_outlasts_an_expired_sign_in_and_a_colleagues_version(page, gateway, zipped):
    client = enter(page, gateway, "cora", *SCOPES)
    job = measured(client, zipped(PatientID="draft", StudyInstanceUID="2.25.11"))["job"]
    view = client.get(f"/jobs/{job}/view").json()
    page.goto(f"{gateway.url}/#/job/{job}")
    expect(page.locator("canvas[data-slice]")).to_have_count(3)
    page.route(
        "**/progress", lambda route: route.abort()
    )  # so that the edit is first to be refused
    page.keyboard.press("b")
    client.post("/logout")
    paint(page, view, (70, 112), (80, 118))
    sign_in(page, "cora")
    page.unroute("**/progress")
    expect(page.get_by_role("heading", name="With your edits")).to_be_visible()
    colleague = Reader(gateway.person("dan", *SCOPES), job)
    colleague.paint()
    colleague.decide("approved")
    expect(page.get_by_text("dan has saved a later version.")).to_be_visible()
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    page.get_by_role("button", name="Apply my edits to it").click()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("link", name="Corrected")).to_be_visible()
    assert colleague.file("report.json").json()["review"]["corrected_by"] == ["dan", "cora"]
