"""A box's AWS credentials: short-lived ones, for its certificate, from AWS IoT's credentials provider."""

import json
import ssl
from datetime import UTC, datetime
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import boto3
import botocore.session
from botocore.credentials import (
    CredentialProvider,
    CredentialResolver,
    RefreshableCredentials,
)

from pandfog.errors import FogError, SettingsError
from pandfog.fog import names
from pandfog.fog.settings import CloudSettings, DeviceSettings

TIMEOUT_S = 8
METHOD = "aws-iot"


def aws_session(agent: str, cloud: CloudSettings) -> boto3.Session:
    """An enrolled box uses its certificate and nothing else. Any other finds credentials as boto3 does."""
    session = botocore.session.Session()
    if cloud.device:
        provider = _Provider(
            cloud.device, names.site_identity(cloud.fleet, cloud.site), cloud.thing(agent)
        )
        session.register_component("credential_provider", CredentialResolver([provider]))
    return boto3.Session(botocore_session=session, region_name=cloud.region)


class _Provider(CredentialProvider):
    METHOD = METHOD

    def __init__(self, device: DeviceSettings, role_alias: str, thing: str) -> None:
        super().__init__()
        self._url, self._thing = (
            f"https://{device.endpoint}/role-aliases/{role_alias}/credentials",
            thing,
        )
        try:
            self._tls = ssl.create_default_context(cadata=device.trusted_roots)
            with TemporaryDirectory() as private:  # ssl takes a key only from a file
                (pem := Path(private, "device.pem")).write_text(
                    f"{device.certificate}\n{device.key.get_secret_value()}"
                )
                self._tls.load_cert_chain(pem)
        except (ssl.SSLError, TypeError, UnicodeError) as error:
            raise SettingsError(
                "The certificate or the key in [cloud.device] is damaged",
                "Copy the file from `pandfog enroll` again.",
            ) from error

    def load(self) -> RefreshableCredentials:
        """They start out expired and are fetched at first use, so an agent can start offline.

        botocore's own margins of 15 and 10 minutes would renew them at every call.
        """
        expired = datetime.fromtimestamp(0, UTC)
        return RefreshableCredentials(
            "", "", "", expired, self._fetch, METHOD, advisory_timeout=300, mandatory_timeout=60
        )

    def _fetch(self) -> dict[str, str]:
        request = Request(self._url, headers={"x-amzn-iot-thingname": self._thing})
        try:
            with urlopen(request, timeout=TIMEOUT_S, context=self._tls) as response:
                given = json.load(response)["credentials"]
        except (OSError, HTTPException, ValueError, KeyError) as error:
            refused = isinstance(error, HTTPError) and error.code in (400, 403, 404)
            raise FogError(
                f"AWS IoT gave {self._thing} no credentials ({error})",
                "This box was revoked or renamed, or its site removed: enrol it again."
                if refused
                else "Check the internet, and that this box has not been revoked.",
            ) from error
        return {
            "access_key": given["accessKeyId"],
            "secret_key": given["secretAccessKey"],
            "token": given["sessionToken"],
            "expiry_time": given["expiration"],
        }
