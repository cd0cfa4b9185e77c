import json
import os
import ssl
import sys
from pathlib import Path

import jsonschema
import pydicom
import pytest
from dicomweb_client import DICOMwebClient
from zeroconf import Zeroconf

from builders.web_gateway import WebGateway, measured
from pandfog_edge.web.routes.thing import SERVICE
from support import eventually, has_masks_of, npm_install, program, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("web")]
NODE_WOT = (
    "@node-wot/core@0.9.2",
    "@node-wot/binding-http@0.9.2",
    "wot-thing-description-types@1.1.0-12-March-2025",
)
FUZZING = """
[parameters]
"path.job" = "{job}"

[[operations]]  # it can't write multipart/related
include-path-regex = "^/dicomweb"
phases.fuzzing.enabled = false
"""


def test_node_wot_finds_its_way_from_the_description_over_tls(
    phantom_nifti, phantom_result, tmp_path
):
    npm_install(tmp_path, *NODE_WOT)
    certificate, key = tmp_path / "gateway.crt", tmp_path / "gateway.key"
    subject = ("-subj", "/CN=box", "-addext", "subjectAltName=IP:127.0.0.1")
    run(
        program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-keyout",
        key,
        "-out",
        certificate,
    )
    web, trust = (
        {"certificate": str(certificate), "key": str(key), "dns_sd": True},
        ssl.create_default_context(cafile=certificate),
    )
    with WebGateway(tmp_path, trust, web=web) as gateway, Zeroconf(["127.0.0.1"]) as zeroconf:
        found = zeroconf.get_service_info(SERVICE, f"PANDFOG box.{SERVICE}", 20_000)
        address = "{scheme}://{0}:{1}{td}".format(
            found.parsed_addresses()[0], found.port, **found.decoded_properties
        )
        schema = (
            tmp_path
            / "node_modules/wot-thing-description-types/schema/td-json-schema-validation.json"
        )
        jsonschema.validate(gateway.stranger().get(address).json(), json.loads(schema.read_text()))
        variables = os.environ | {
            "NODE_PATH": str(tmp_path / "node_modules"),
            "NODE_EXTRA_CA_CERTS": str(certificate),
        }
        arguments = address, "thing", gateway.secret("thing", "read", "submit"), phantom_nifti
        learnt = json.loads(
            run(
                "node", Path(__file__).with_name("wot_client.cjs"), *arguments, env=variables
            ).stdout.splitlines()[-1]
        )
    assert (learnt["event"]["job"], learnt["event"]["state"]) == (learnt["job"], "done")
    assert learnt["report"]["lungs"] == phantom_result.report.lungs.model_dump(mode="json")


def test_dicomweb_client_stores_a_study(gateway, client, phantom_series, phantom_result):
    images = [pydicom.dcmread(path) for path in sorted(phantom_series.iterdir())]
    web = DICOMwebClient(
        f"{gateway.url}/dicomweb",
        headers={"Authorization": client.headers["authorization"]},
        chunk_size=2**18,
    )
    assert len(
        web.store_instances(images, images[0].StudyInstanceUID).ReferencedSOPSequence
    ) == len(images)
    (job,) = eventually(
        lambda: [
            j for j in gateway.data.journal.recent(9) if j.input == "images" and j.state == "done"
        ]
    )
    assert has_masks_of(gateway.data.result(job.id), phantom_result)
    headers, body = {"content-type": "multipart/related; boundary=b"}, b"--b\r\n\r\n%b\r\n--b--\r\n"
    for path, content, reason in (
        ("", b"no DICOM", 0xC000),
        ("/1.2.3", next(phantom_series.iterdir()).read_bytes(), 0xA900),
    ):
        answer = client.post(f"/dicomweb/studies{path}", content=body % content, headers=headers)
        assert (
            answer.status_code,
            pydicom.Dataset.from_json(answer.text).FailedSOPSequence[0].FailureReason,
        ) == (
            409,
            reason,
        )


def test_schemathesis_finds_no_server_error(phantom_nifti, tmp_path):
    """Leaves out the two endless streams, and signing out, which would end the run's token."""
    with WebGateway(tmp_path) as gateway:
        client = gateway.program("fuzzer", "read", "submit", "admin")
        job = measured(client, phantom_nifti.read_bytes())["job"]
        (tmp_path / "schemathesis.toml").write_text(FUZZING.format(job=job))
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{gateway.url}/openapi.json",
            "--seed",
            0,
        ]
        options = [
            "--checks",
            "not_a_server_error",
            "--phases",
            "coverage,fuzzing",
            "--max-examples",
            12,
            "--generation-database",
            "none",
        ]
        left_out = ["--exclude-path-regex", "^/(events|logout)", "--exclude-operation-id", "delete"]
        run(
            *command,
            *options,
            *left_out,
            "-H",
            f"Authorization: {client.headers['authorization']}",
            cwd=tmp_path,
        )
        assert client.get(f"/jobs/{job}").status_code == 200
        assert "request failed" not in gateway.log.read_text()
