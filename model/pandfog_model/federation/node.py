"""A site's side of the network: a SuperNode that connects to the coordinator.

The SuperNode is restarted whenever it exits.
"""

import os
import ssl
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import httpx
from flwr.proto.runtime_pb2 import PushTaskOutputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message

from pandfog.errors import SettingsError, TrainingError
from pandfog.process.children import Child, free_port
from pandfog_model.federation.keys import read_private_key
from pandfog_model.federation.link import CERTIFICATE, split_address
from pandfog_model.federation.runtime import POLL_S, Runtime
from pandfog_model.federation.site import MODEL, STATE, Site

ONLINE_AFTER_DEATH_S = 70
"""Flower counts a killed site as online for a minute, and refuses its key meanwhile."""
SENDING_S, LINGER_S = 20, 3
REFUSED, UNTRUSTED, SENT = (
    "Failed to initialize the connection",
    "CERTIFICATE_VERIFY_FAILED",
    "Sent successfully",
)


def join(site: Site, address: str, key: Path, certificate: Path) -> None:
    """Take part in a federation until the site has written its own bundle.

    If the coordinator is not up yet or goes down, this waits for it.

    Raises:
        SettingsError: If the address, the key or the certificate is invalid.
        TrainingError: If the coordinator does not match the certificate, or refuses the key.
    """
    host, port = split_address(address)
    read_private_key(key)
    try:
        ssl.create_default_context(cafile=certificate)
    except OSError as error:
        raise SettingsError(
            f"{certificate} is not a certificate ({error})",
            f"Ask the coordinator for {CERTIFICATE}.",
        ) from error
    if (site.folder / MODEL).exists():
        site.say(
            f"{site.folder} already holds its bundle. For another federation, "
            "join into a new folder."
        )
        return
    site.say(f"Waiting for the coordinator at {address}")
    refused_at = None
    while True:
        runtime = Runtime(free_port(), site.folder)
        arguments = (
            f"--superlink={host}:{port}",
            f"--root-certificates={certificate}",
            f"--auth-supernode-private-key={key}",
        )
        (site.folder / "supernode.log").unlink(missing_ok=True)
        node = Child(
            site.folder,
            "supernode",
            os.environ,
            "pandfog_model.federation.flower:supernode",
            *arguments,
            *runtime.arguments,
        )
        try:
            _serve(site, node, runtime)
        finally:
            node.stop()
        if site.error:
            raise site.error
        if site.finished:
            return
        log = node.log.read_text(errors="replace")
        if UNTRUSTED in log:
            raise TrainingError(
                f"{address} does not match {certificate}",
                f"Ask the coordinator for its address and its {CERTIFICATE}.",
            )
        refused_at = (refused_at or monotonic()) if REFUSED in log else None
        if refused_at and (
            not (site.folder / STATE).exists() or monotonic() - refused_at > ONLINE_AFTER_DEATH_S
        ):
            raise TrainingError(
                f"The coordinator at {address} refused the key {key}: it is unknown there, "
                "or in use",
                "Send the coordinator this site's .pub file, and check this machine's clock.",
            )
        sleep(1)


def _serve(site: Site, node: Child, runtime: Runtime) -> None:
    """Answer the SuperNode's tasks until it exits, or the site finishes or fails."""
    sent = 0
    while node.process.poll() is None and not (site.finished or site.error):
        if not (token := runtime.next_token(TaskType.CLIENT_APP)):
            sleep(POLL_S)
            continue
        # The SuperNode may exit at any time.
        with suppress(httpx.HTTPError, ObjectPullError), runtime.task(token) as client:
            message, context, *_ = pull_task_input(client)
            reply, sent = site.answer(message), _sent(node)
            push_message(client, reply, context)
            client.PushTaskOutput(PushTaskOutputRequest(sub_status="completed"))
    deadline = monotonic() + SENDING_S
    while node.process.poll() is None and _sent(node) == sent and monotonic() < deadline:
        sleep(POLL_S)
    if site.finished:
        # The SuperLink drops a reply if its node disconnects before the coordinator has fetched it.
        sleep(LINGER_S)


def _sent(node: Child) -> int:
    """Count the replies that the SuperNode's log reports as sent."""
    return node.log.read_text(errors="replace").count(SENT)
