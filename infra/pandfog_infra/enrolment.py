"""Giving a device its identity in AWS IoT and its own queue, and taking them away."""

import json
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import TYPE_CHECKING, Any

import boto3
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from pandfog.errors import FogError
from pandfog.fog import names
from pandfog.fog.messages import STALE_AFTER_S
from pandfog_infra.account import BUCKET_OUTPUT, stack_outputs

if TYPE_CHECKING:
    from mypy_boto3_sqs import SQSClient

DETACH_TRIES = 15


class Devices:
    """The enrolled devices of one site."""

    def __init__(self, session: boto3.Session, fleet: str, site: str) -> None:
        self._session, self._fleet, self._site = session, fleet, site
        self._iot, self._sqs = session.client("iot"), session.client("sqs")
        self._policy = names.site_identity(fleet, site)

    def names(self) -> list[str]:
        """Return the names of the site's devices. Raise `FogError` if there is no such site."""
        prefix, pages = self._thing(""), self._iot.get_paginator("list_things").paginate()
        things = (thing["thingName"] for page in pages for thing in page["things"])
        found = sorted(thing.removeprefix(prefix) for thing in things if thing.startswith(prefix))
        if not found:
            self._site_queue()  # in the wrong region, an empty list would look like "all revoked"
        return found

    def enroll(self, agent: str, stack: str, deliver: Callable[[dict[str, Any]], None]) -> None:
        """Register a device, and pass its [cloud] settings to `deliver`.

        Its private key is made here, and AWS never sees it. If any step fails, the earlier ones are
        undone.
        """
        (bucket,), thing = stack_outputs(self._session, stack, BUCKET_OUTPUT), self._thing(agent)
        site_queue = self._site_queue()
        if self._exists(thing):
            raise FogError(
                f"{self._site} already has a device named {agent}",
                "Choose another name, or revoke that device.",
            )
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, agent)])
        request = x509.CertificateSigningRequestBuilder(subject).sign(key, hashes.SHA256())
        self._iot.create_thing(thingName=thing)
        try:
            create_agent_queue(self._sqs, thing, site_queue)
            made = self._iot.create_certificate_from_csr(
                certificateSigningRequest=request.public_bytes(Encoding.PEM).decode(),
                setAsActive=True,
            )
            self._iot.attach_thing_principal(thingName=thing, principal=made["certificateArn"])
            self._iot.attach_policy(policyName=self._policy, target=made["certificateArn"])
            endpoint = self._iot.describe_endpoint(endpointType="iot:CredentialProvider")
            device = {
                "endpoint": endpoint["endpointAddress"],
                "certificate": made["certificatePem"],
                "key": key.private_bytes(
                    Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
                ).decode(),
            }
            deliver(
                {
                    "fleet": self._fleet,
                    "site": self._site,
                    "region": self._session.region_name,
                    "bucket": bucket,
                    "device": device,
                }
            )
        except BaseException:
            with suppress(Exception):  # the first error says more
                self.revoke(agent)
            raise

    def revoke(self, agent: str) -> None:
        """Delete a device's certificates, queue and thing.

        Each certificate is revoked first. The thing is deleted last, so that an interrupted call
        can be repeated.
        """
        thing = self._thing(agent)
        if not self._exists(thing):
            raise FogError(
                f"{self._site} has no device named {agent}",
                f"It has: {', '.join(self.names()) or 'none'}.",
            )
        for arn in self._iot.list_thing_principals(thingName=thing)["principals"]:
            certificate = arn.rpartition("/")[2]
            self._iot.update_certificate(certificateId=certificate, newStatus="REVOKED")
            for policy in self._iot.list_attached_policies(target=arn)["policies"]:
                self._iot.detach_policy(policyName=policy["policyName"], target=arn)
            self._iot.detach_thing_principal(thingName=thing, principal=arn)
            self._once_detached(self._iot.delete_certificate, certificateId=certificate)
        with suppress(self._sqs.exceptions.QueueDoesNotExist):
            self._sqs.delete_queue(QueueUrl=self._sqs.get_queue_url(QueueName=thing)["QueueUrl"])
        self._once_detached(self._iot.delete_thing, thingName=thing)

    def _site_queue(self) -> str:
        """Return the URL of the site's queue. Raise `FogError` if the site is not deployed."""
        name = names.site_queue(self._fleet, self._site)
        try:
            return self._sqs.get_queue_url(QueueName=name)["QueueUrl"]
        except self._sqs.exceptions.QueueDoesNotExist as error:
            raise FogError(
                f"The fleet {self._fleet} has no site {self._site} in {self._session.region_name}",
                "Check --region and --fleet, or list the site in cdk.json and deploy.",
            ) from error

    def _thing(self, agent: str) -> str:
        return names.agent_queue(self._fleet, self._site, agent)

    def _exists(self, thing: str) -> bool:
        try:
            return bool(self._iot.describe_thing(thingName=thing))
        except self._iot.exceptions.ResourceNotFoundException:
            return False

    def _once_detached(self, delete: Callable[..., object], **what: str) -> None:
        """Retry a deletion until it succeeds, because detaching takes AWS IoT some seconds."""
        for _ in range(DETACH_TRIES):
            with suppress(
                self._iot.exceptions.DeleteConflictException,
                self._iot.exceptions.InvalidRequestException,
            ):
                delete(**what)
                return
            sleep(2)
        delete(**what)


def create_agent_queue(sqs: SQSClient, name: str, sibling_url: str) -> None:
    """Create an agent's queue, in the account and region of the queue at `sibling_url`."""
    sibling = sqs.get_queue_attributes(QueueUrl=sibling_url, AttributeNames=["QueueArn"])
    tls_only = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "sqs:*",
        "Resource": f"{sibling['Attributes']['QueueArn'].rpartition(':')[0]}:{name}",
        "Condition": {"Bool": {"aws:SecureTransport": "false"}},
    }
    try:
        sqs.create_queue(
            QueueName=name,
            Attributes={
                "MessageRetentionPeriod": str(round(STALE_AFTER_S)),
                "VisibilityTimeout": "2",
                "SqsManagedSseEnabled": "true",
                "Policy": json.dumps({"Version": "2012-10-17", "Statement": [tls_only]}),
            },
        )
    except sqs.exceptions.QueueDeletedRecently as error:
        raise FogError(
            "A device of that name was revoked less than a minute ago", "Wait, and try again."
        ) from error
