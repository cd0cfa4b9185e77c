import shutil
from pathlib import Path

import pytest

from browsing import checked_page
from builders.scans import write_series
from builders.web_gateway import WebGateway, measured

HOSTILE = "<img src=x onerror=alert(1)>^Zoë"


@pytest.fixture(scope="package")
def gateway(tmp_path_factory):
    with WebGateway(tmp_path_factory.mktemp("web"), web={"max_upload_gb": 0.06}) as running:
        yield running


@pytest.fixture(scope="package")
def client(gateway):
    return gateway.program("all", "read", "submit", "admin")


@pytest.fixture(scope="package")
def zipped(phantom, tmp_path_factory):
    """Makes a zip of the phantom with these tags."""

    def make(voxels=phantom[0], **tags):
        folder = tmp_path_factory.mktemp("zipped")
        series = write_series(
            folder / "series", voxels, phantom[1], **{"PatientName": HOSTILE} | tags
        )
        return Path(shutil.make_archive(folder / "scan", "zip", series)).read_bytes()

    return make


@pytest.fixture(scope="package")
def done(client, zipped):
    return measured(
        client, zipped(PatientID="first", StudyDate="20260301", StudyInstanceUID="2.25.1")
    )


@pytest.fixture
def page():
    with checked_page() as opened:
        yield opened
