"""The checks of `pandfog doctor`. Each failure is reported with its fix."""

import os
import socket
import stat
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from pandfog.errors import FogError, PandfogError
from pandfog.fog import names
from pandfog.fog.settings import AgentSettings, key_files
from pandfog.inference.bundle import load_bundle
from pandfog.inference.runtime import check_every_network
from pandfog.storage.ownership import require_writable
from pandfog_edge.delivery.fhir import FhirServer
from pandfog_edge.fog.broker_link import BrokerLink
from pandfog_edge.jobs.agreement import missing_files, unknown_folders
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.pacs import connect
from pandfog_edge.pacs.search import Query, find_studies
from pandfog_edge.status import read_status
from pandfog_edge.tls import require_current, server_context

Check = tuple[str, Callable[[], object]]


def examine(settings: AgentSettings) -> Iterator[tuple[str, str | None]]:
    """Yield the subject of each check with its problem, or with None if the check passed."""
    yield "settings", None
    for subject, check in _checks(settings):
        try:
            check()
            yield subject, None
        except PandfogError as error:
            yield subject, str(error)
        except NoCredentialsError:
            yield (
                subject,
                "There are no AWS credentials. Use the settings file from `pandfog enroll`.",
            )
        except (BotoCoreError, ClientError) as error:
            yield (
                subject,
                f"{error}. Check the internet, and that this device is enrolled under this name.",
            )


def _checks(settings: AgentSettings) -> Iterator[Check]:
    yield "model", lambda: check_every_network(load_bundle())
    if settings.gateway:
        yield from _gateway_checks(settings)
    if cloud := settings.cloud:
        link = cache(partial(BrokerLink, settings.name, cloud))
        yield "site queue", lambda: link().site_queue
        yield "own queue", lambda: link().own_queue
        if settings.gateway:
            yield "bucket", lambda: link().bucket(8).keys(names.site_prefix(cloud.site))


def _gateway_checks(settings: AgentSettings) -> Iterator[Check]:
    """Yield the gateway's checks. Ports are checked only while the gateway is not running."""
    data = DataFolder(settings)
    gateway = data.settings
    yield "data folder", partial(require_writable, data.root)
    yield "free space", data.require_room
    yield "results folder", partial(require_writable, data.results)
    yield "privacy", partial(_check_privacy, data)
    yield "journal and files", partial(_check_agreement, data)
    yield "jobs", partial(_check_jobs, data)
    if gateway.watch:
        yield "watched folder", partial(_check_watched_folder, gateway.watch, data.has_gateway())
    if gateway.pacs:
        yield "PACS", connect(gateway).check
        yield "fetches", partial(_check_fetches, data)
    if gateway.fhir:
        yield "FHIR server", FhirServer(gateway.fhir).check
    if gateway.dicom and gateway.dicom.tls:
        yield "DICOM listener's TLS", partial(server_context, gateway.dicom.tls)
    for key, path in key_files(settings).items():
        if key.endswith("certificate"):
            yield key, partial(require_current, path)
    if data.has_gateway():
        if settings.cloud:
            yield "broker", partial(_check_broker, data)
        return
    if gateway.web.enabled:
        yield (
            "web port",
            partial(_check_port, str(gateway.web.listen), gateway.web.port, "gateway.web.port"),
        )
    if gateway.dicom:
        yield (
            "DICOM port",
            partial(
                _check_port, str(gateway.dicom.listen), gateway.dicom.port, "gateway.dicom.port"
            ),
        )
    if settings.cloud:
        yield (
            "LAN port",
            partial(
                _check_port,
                gateway.lan_host or "",
                gateway.lan_port,
                "gateway.lan_port or gateway.lan_host",
            ),
        )


def _check_broker(data: DataFolder) -> None:
    status = read_status(data, [])
    if not (status.fleet and status.cloud_up):
        raise FogError(
            "The broker does not answer this gateway",
            "Check the internet connection, the broker function's log, and the site's name.",
        )


def _check_privacy(data: DataFolder) -> None:
    """Fail if other users can access the data folder or the results folder."""
    for folder in (data.root, data.results):
        if os.name != "nt" and folder.exists() and folder.stat().st_mode & stat.S_IRWXO:
            raise FogError(
                f"Every user of this machine can look into {folder}",
                "Give the gateway a folder that its user owns, or run `chmod o-rwx` on this one.",
            )


def _check_agreement(data: DataFolder) -> None:
    """Fail if the journal is damaged, a job lacks files, or a job's folder is unknown."""
    fix = "Move the data folder away, and restore a backup with `pandfog restore`."
    data.journal.require_sound()
    lacking = [
        lost
        for job in data.journal.all()
        if (lost := next(missing_files(data, job), None)) and data.journal.get(job.id) == job
    ]
    if lacking:
        raise FogError(
            f"Jobs whose files are missing or cut short: {len(lacking)}, such as {lacking[0]}",
            f"{fix} Or delete those jobs on the page, and send their scans again.",
        )
    if unknown := unknown_folders(data):
        raise FogError(
            f"Job folders that the journal does not know: {len(unknown)}, such as {unknown[0]}",
            f"{fix} Or submit the scans in them, and remove them.",
        )


def _check_jobs(data: DataFolder) -> None:
    """Fail if a job has failed without being superseded, or if a result awaits delivery."""
    jobs = data.journal.recent(0)
    if failed := [job for job in jobs if job.state == "failed" and not job.superseded_by]:
        raise FogError(
            f"Jobs that failed: {len(failed)}",
            f"`pandfog status` says why. Their scans are kept in {data.jobs}.",
        )
    if waiting := data.due_for_delivery():
        raise FogError(
            f"Results that wait for delivery: {len(waiting)}",
            waiting[0].delivery_error or "Start the agent.",
        )


def _check_fetches(data: DataFolder) -> None:
    if troubled := [fetch for fetch in data.journal.fetches.unmet() if fetch.error]:
        raise FogError(
            f"Studies that could not be fetched: {len(troubled)}",
            f"{troubled[0].error} Ask for them again, or clear them on the page's PACS screen.",
        )
    pacs, listener = data.settings.pacs, data.settings.dicom
    senders = [sender.ae_title for sender in listener.senders] if listener else []
    if pacs and pacs.retrieve == "move" and pacs.ae_title not in senders:
        raise FogError(
            f"C-MOVE can't work, as {pacs.ae_title} may not send to the gateway",
            "Add it to gateway.dicom.senders.",
        )
    if pacs and (pacs.fetch_earlier or data.journal.fetches.recent(1)):  # some only take results
        find_studies(connect(data.settings), Query(study_uid="2.25.0"))


def _check_watched_folder(folder: Path, running: bool) -> None:
    """Fail unless the watched folder is readable, or will be created when the agent starts."""
    will_be_made = not running and not folder.exists() and folder.parent.is_dir()
    if not (will_be_made or (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK))):
        raise FogError(
            f"{folder} is missing, or this user can't read it", "Check its mount, or gateway.watch."
        )


def _check_port(host: str, port: int, key: str) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise FogError(f"Port {port} can't be used ({error.strerror})", f"Change {key}.") from error
