"""DCMTK as a scanner and Orthanc as a PACS, and waiting for the gateway between them."""

import json
import subprocess
from contextlib import contextmanager, suppress

import urllib3

from pandfog.process.children import free_port
from support import eventually, program, run


def ended(data, count, *, delivered=True):
    def found():
        jobs = data.journal.recent(99)
        return (
            len(jobs) >= count
            and all(job.delivered if delivered else job.copied for job in jobs)
            and jobs
        )

    return eventually(found)


def node(port, host="127.0.0.1"):
    return {"listen": "127.0.0.1", "port": port, "senders": [{"ae_title": "CT1", "host": host}]}


def dcmtk(tool, port, *files, title="CT1", check=True):
    """By its folder, because pynetdicom installs scripts of the same names."""
    path = program("dcmdump").removesuffix("dcmdump") + tool
    options = ["-xs"] if files else []
    return run(
        path,
        *options,
        "-aet",
        title,
        "-aec",
        "PANDFOG",
        "127.0.0.1",
        port,
        *files,
        check=check,
        env={"TCP_NODELAY": "1"},
    )


@contextmanager
def orthanc(folder, dicom_port, **more):
    """Gives a function that asks its REST API; it returns None while Orthanc does not answer."""
    settings = {
        "HttpPort": free_port(),
        "DicomPort": dicom_port,
        "DicomAet": "PACS",
        "RemoteAccessAllowed": False,
    }
    (folder / "orthanc.json").write_text(
        json.dumps(settings | more | {"StorageDirectory": str(folder / "orthanc")})
    )

    def get(path, method="GET", **options):
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request(
                method,
                f"http://127.0.0.1:{settings['HttpPort']}{path}",
                retries=False,
                timeout=120,
                **options,
            )

    with subprocess.Popen(
        [program("Orthanc"), folder / "orthanc.json"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: get("/system"))
            yield get
        finally:
            process.kill()
