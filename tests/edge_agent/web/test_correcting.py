"""A reader corrects and approves a result in the browser."""

import shutil
from pathlib import Path

import cc3d
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy import ndimage

import pandfog
from browsing import enter, look, place_of, sign_in
from builders.web_gateway import Reader, WebGateway, measured
from pandfog.process.children import free_port
from pandfog.results.report import Report
from peers import orthanc
from support import cli, eventually

pytestmark = pytest.mark.slow
SCOPES = "read", "submit", "review"


def go_to(page, index):
    page.get_by_role("slider", name="axial slice").fill(str(index))
    expect(page.locator(".axial .outlines")).to_have_attribute("data-slice", str(index))


def paint(page, view, start, end):
    page.mouse.move(*place_of(page, view, start))
    page.mouse.down()
    page.mouse.move(*place_of(page, view, end), steps=4)
    page.mouse.up()


@pytest.mark.parametrize("page", ["chromium", "firefox-esr"], indirect=True)
def test_a_reader_corrects_a_real_chest_and_approves_it(
    page, chest, chest_result, tmp_path, request
):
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
        sign_in(page, "ana")
        expect(page.locator("canvas[data-slice]")).to_have_count(3)
        page.keyboard.press("r")
        go_to(page, level)
        page.mouse.click(*place_of(page, view, inside))
        expect(page.get_by_text("Unsaved edits: 1.")).to_be_visible()
        page.keyboard.press("b")
        go_to(page, 80)
        paint(page, view, clear, clear + 8)
        expect(page.get_by_text("Unsaved edits: 2.")).to_be_visible()
        paint(page, view, clear - 30, clear - 20)
        expect(page.get_by_text("Unsaved edits: 3.")).to_be_visible()
        page.keyboard.press("Control+z")
        expect(page.get_by_text("Unsaved edits: 2.")).to_be_visible()
        look(page, f"correcting-{request.node.callspec.id}")
        page.reload()
        expect(page.get_by_role("heading", name="With your edits")).to_be_visible()
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_text("Approved by ana")).to_be_visible()
        expect(page.locator("canvas[data-slice]")).to_have_count(3)

        masks = {name: tmp_path / f"{name}.nii.gz" for name in ("lungs", "lesions", "lobes")}
        for name, path in masks.items():
            path.write_bytes(
                client.get(
                    page.get_by_role("link", name=f"Mask: {name}").get_attribute("href")
                ).content
            )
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
        page.get_by_role("link", name="Reviews").click()
        expect(page.get_by_role("cell", name=report.model.sha256[:12])).to_be_visible()
        look(page, "reviews")
        page.goto("about:blank")
    if request.node.callspec.id == "chromium":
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
