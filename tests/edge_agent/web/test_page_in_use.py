"""What goes wrong in a day of reading and of administration, tried in the browser."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import enter, look, sign_in
from builders.scans import write_series
from builders.web_gateway import PASSWORD, WebGateway, measured
from pandfog.fog.policy import SitePolicy
from pandfog.process.children import free_port
from pandfog_edge.web.auth.access_file import open_access
from pandfog_edge.web.auth.accounts import Account, Accounts
from pandfog_edge.web.auth.audit import Audit
from pandfog_infra.loopback.stack import LoopbackStack
from support import npm_install, program

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("web")]
PROVIDER = "oidc-provider@9.17.0"


def results(page):
    return page.get_by_role("region", name="Results")


def as_upload(name, content):
    return {"name": name, "mimeType": "application/zip", "buffer": content}


def test_a_reader_finds_patients_and_their_files(page, gateway, zipped):
    client = enter(page, gateway, "finder", "read", "submit")
    for number, name in enumerate(("Findsmith^John", "Findmüller^Eva")):
        tags = {"PatientID": f"f{number}", "PatientBirthDate": f"195{number}0203"}
        measured(client, zipped(PatientName=name, StudyInstanceUID=f"2.25.3{number}", **tags))
    page.goto(gateway.url)
    links, search, names = results(page).get_by_role("link"), page.get_by_role("searchbox"), set()
    search.fill("find")
    page.get_by_role("button", name="Patient or scan").click()
    expect(links).to_have_text(["Findmüller, Eva", "Findsmith, John"])
    page.get_by_role("button", name="Patient or scan").click()
    expect(links).to_have_text(["Findsmith, John", "Findmüller, Eva"])
    for label, value in (("Grade", "4"), ("Review", "approved")):
        page.get_by_role("combobox", name=label).select_option(value)
        expect(results(page)).to_have_text("No result matches.")
        page.get_by_role("combobox", name=label).select_option("")
        expect(links).to_have_count(2)
    for words, born in (("John Findsmith", "1950-02-03"), ("findmuller", "1951-02-03")):
        page.get_by_role("searchbox").fill(words)
        expect(links).to_have_count(1)
        expect(results(page)).to_contain_text(born)
        links.click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Mask: lungs").click()
        names.add(download.value.suggested_filename.partition("_")[0])
        expect(page.locator("canvas[data-slice]")).to_have_count(3)
        page.emulate_media(media="print")
        expect(page.get_by_role("button", name="Redo")).to_be_hidden()
        assert page.pdf(format="A4").count(b"/Type /Page\n") == 1
        page.emulate_media(media="screen")
        page.get_by_role("link", name="Worklist").click()
    assert names == {"Findsmith", "Findmüller"}


def test_a_reader_sees_the_series_and_measures_another(page, gateway, phantom, tmp_path):
    for number, slices in ((2, slice(None)), (3, slice(5, 30))):
        tags = {"SeriesNumber": number, "PatientID": "two series", "StudyInstanceUID": "2.25.33"}
        write_series(tmp_path / "study" / str(number), phantom[0][..., slices], phantom[1], **tags)
    scan = Path(shutil.make_archive(tmp_path / "study", "zip", tmp_path / "study")).read_bytes()
    job = measured(enter(page, gateway, "chooser", "read", "submit"), scan)["job"]
    page.goto(f"{gateway.url}/#/job/{job}")
    page.get_by_text("Series sent").click()
    expect(page.get_by_role("row", name="40 at")).to_contain_text("Measured")
    page.get_by_role("button", name="Measure").click()
    expect(page.get_by_text("Measured: series 3")).to_be_visible()


def test_a_refused_scan_has_a_name_and_plain_advice_and_can_be_cleared(
    page, gateway, zipped, phantom, done, tmp_path
):
    client = enter(page, gateway, "clearer", "read", "submit")
    lungless = phantom[0].copy()
    lungless[20:140, 30:130] = 40
    measured(client, zipped(lungless, PatientName="Refused^Rita", StudyInstanceUID="2.25.34"))
    page.goto(gateway.url)
    row = results(page).get_by_role("row", name="Refused, Rita")
    expect(row).to_contain_text("No lungs were found")
    row.get_by_role("button", name="Clear").click()
    expect(row.get_by_role("button")).to_have_count(0)
    expect(results(page).get_by_role("row").nth(1)).not_to_contain_text("Rita")
    studies = [
        write_series(tmp_path / uid, *phantom, StudyInstanceUID=uid)
        for uid in ("2.25.35", "2.25.36")
    ]
    page.locator("input[webkitdirectory]").set_input_files(studies[0].parent)
    expect(page.get_by_text("holds 2 studies")).not_to_contain_text("--")


def test_uploads_wait_for_their_sender_to_sign_in_again(page, gateway, zipped):
    client = enter(page, gateway, "sender", "read", "submit")
    page.goto(gateway.url)
    held = []
    page.route("**/jobs?*", lambda route: held.append(route), times=1)
    scans = [
        as_upload(f"{n}.zip", zipped(PatientName=f"Queued^{n}", StudyInstanceUID=f"2.25.4{n}"))
        for n in "12"
    ]
    page.locator("input[multiple]").set_input_files(scans)
    expect(page.get_by_role("progressbar", name="Upload of")).to_have_count(2)
    client.post("/logout")
    expect(page.get_by_text("Scans not yet sent: 2.")).to_be_visible()
    held[0].continue_()
    gateway.person("colleague", "read", "submit")
    sign_in(page, "colleague")
    expect(results(page)).to_be_visible()
    expect(page.get_by_role("progressbar", name="Upload of")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "sender")
    expect(results(page).get_by_role("link", name="Queued")).to_have_count(2)


def test_eight_tabs_follow_a_restart_and_a_deletion_and_signing_out_holds(page, zipped, tmp_path):
    gateway = WebGateway(tmp_path, web={"port": free_port()})
    with gateway:
        client = enter(page, gateway, "ana", "read", "submit", "admin")
        tabs = [page, *(page.context.new_page() for _ in range(7))]
        for tab in tabs:
            tab.goto(gateway.url)
            expect(results(tab)).to_have_text("No results yet.")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.wait_for_timeout(2000)
    expect(page.locator("#notices p")).to_have_count(1)
    with gateway:
        job = measured(client, zipped())["job"]
        for tab in tabs:
            expect(results(tab).get_by_role("link")).to_have_count(1)
            expect(tab.get_by_role("alert")).to_be_empty()
        tabs[1].goto(f"{gateway.url}/#/job/{job}")
        expect(tabs[1].get_by_role("link", name="Open report")).to_be_visible()
        client.delete(f"/jobs/{job}").raise_for_status()
        expect(results(tabs[-1])).to_have_text("No results yet.")
        expect(tabs[1].get_by_role("heading", name="No such job")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    for tab in (page, tabs[-1]):
        expect(tab.locator("main")).to_contain_text("You are not signed out yet")
    with gateway:
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert client.get("/jobs").status_code == 401


def test_each_scope_is_offered_only_what_it_may_do(page, gateway, done):
    refused = []
    page.on("response", lambda response: response.status == 403 and refused.append(response.url))
    for scope, tabs in (
        ("submit", ["Worklist"]),
        ("admin", ["Administration"]),
        ("read", ["Worklist", "Reviews", "Fleet"]),
    ):
        enter(page, gateway, f"only-{scope}", scope)
        page.goto("about:blank")
        page.goto(f"{gateway.url}/#/job/{done['job']}")
        expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(tabs)
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        assert page.locator('main a[href^="#/job"]').count() == 0 or scope == "read"
    expect(page.locator("canvas[data-slice]")).to_have_count(3)
    for name in ("Redo", "Delete", "Approve", "Brush"):
        expect(page.get_by_role("button", name=name)).to_have_count(0)
    assert refused == []


def test_an_administrator_searches_the_audit_log_and_sees_a_new_secret(page, gateway):
    audit = Audit(open_access(gateway.data.root))
    for number in range(150):
        audit.note("=busy", "", "viewed images", f"entry {number}")
    enter(page, gateway, "auditor", "admin")
    page.goto(gateway.url)
    log = page.get_by_role("region", name="Audit log")
    log.get_by_label("Who").fill("busy")
    log.get_by_role("button", name="Filter").click()
    expect(log.get_by_role("cell", name="auditor")).to_have_count(0)
    log.get_by_role("button", name="Earlier").click()
    expect(log.get_by_role("row")).to_have_count(51)
    with page.expect_download() as download:
        log.get_by_role("link", name="Export").click()
    rows = list(csv.DictReader(download.value.path().read_text("utf-8").splitlines()))
    assert (len(rows), rows[0]["who"]) == (150, "'=busy")
    page.set_viewport_size({"width": 1000, "height": 300})
    page.get_by_label("Name").fill("newcomer")
    page.get_by_role("button", name="Add").click()
    expect(page.locator(".secret")).to_be_in_viewport()
    expect(log.get_by_role("cell", name="granted read, submit").first).to_be_attached()
    for scope in ("read", "submit"):
        page.get_by_label(scope, exact=True).uncheck()
    page.get_by_label("Name").fill("nobody")
    page.get_by_role("button", name="Add").click()
    expect(page.get_by_text("The scopes list needs at least 1.")).to_be_in_viewport()


def test_the_fleet_shows_a_lost_worker_and_a_dead_broker(page, tmp_path):
    port = free_port()
    with LoopbackStack(tmp_path, SitePolicy(), heartbeat_s=0.5) as stack:
        data = stack.start_gateway("gateway", web={"port": port})
        stack.start_worker("pi")
        accounts = Accounts(open_access(data.root))
        accounts.issue(Account(name="it", scopes=["read"]))
        accounts.set_password("it", PASSWORD)
        stack.wait_for_fleet(data, 1)
        page.goto(f"http://127.0.0.1:{port}/#/fleet")
        sign_in(page, "it")
        expect(page.get_by_role("row", name="pi")).to_contain_text("Present")
        stack.children["pi"].kill()
        expect(page.get_by_role("row", name="pi")).to_contain_text("Lost since")
        expect(page.get_by_text("The broker answers.")).to_be_visible()
        stack.children["broker"].kill()
        expect(page.get_by_text("The broker does not answer")).to_be_visible()


def test_the_hospitals_provider_is_asked_for_groups_and_a_refusal_is_a_page(page, tmp_path):
    npm_install(tmp_path, PROVIDER)
    script, port = (
        shutil.copy(Path(__file__).with_name("openid_provider.js"), tmp_path / "provider.mjs"),
        free_port(),
    )
    openid = {
        "issuer": f"http://127.0.0.1:{port}",
        "client_id": "pandfog",
        "client_secret": "secret",
        "scopes": ["groups"],
        "groups": {"radiology": ["read"]},
    }
    with WebGateway(tmp_path, web={"openid": openid}) as gateway:
        command = [program("node"), script, str(port), f"{gateway.url}/login/openid/callback"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as provider:
            try:
                assert any("listening" in line for line in provider.stdout)
                for group, heading in (("kitchen", "Not signed in"), ("radiology", "Worklist")):
                    page.context.clear_cookies()
                    page.goto(gateway.url)
                    page.get_by_role("link", name="Use my hospital account").click()
                    page.get_by_placeholder("login").fill(group)
                    page.get_by_placeholder("password").fill("any")
                    page.get_by_role("button", name="Sign-in").click()
                    page.get_by_role("button", name="Continue").click()
                    expect(page.get_by_role("heading", name=heading)).to_be_visible()
                    look(page, f"openid-{group}")
            finally:
                provider.terminate()
