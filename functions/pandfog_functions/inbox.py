"""The inbox function, which measures scans from senders that have no gateway.

A file in `inbox/SITE/` gets a result folder, or `error.json`, in `results/SITE/`. The bucket keeps
versions, so a file is not lost when another is dropped under its name. File names and error texts
may identify the patient, and are never logged.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from urllib.parse import unquote_plus
from uuid import uuid4

import boto3
from botocore.exceptions import ClientError

from pandfog.errors import InternalError, NotAScanError, PandfogError, ScanError, ScanTooLargeError
from pandfog.fog import names
from pandfog.fog.bucket import Bucket
from pandfog.fog.policy import INBOX_MAX_BYTES, INBOX_MAX_SLICES, INBOX_TRIES
from pandfog.inference.bundle import Bundle, load_bundle
from pandfog.inference.runtime import proven_bundle
from pandfog.pipeline import segment
from pandfog.process.privacy import silence_pydicom
from pandfog.results.folder import ERROR, REPORT, file_names
from pandfog.results.refusal import error_json, save_refusal
from pandfog.results.report import Placement
from pandfog.scans import read_scan
from pandfog_functions.environment import InboxEnvironment
from pandfog_functions.metrics import Metric
from pandfog_functions.records import Batch, Record, count, drop, logger

NAME_BYTES = 700
"""How many bytes of a file's name fit in the S3 key of its results."""
TOO_LARGE_FIX = "Send the chest series alone, or send the scan through a gateway."

silence_pydicom()


@dataclass(frozen=True)
class Dropped:
    """One version of a file that was uploaded to a site's inbox."""

    site: str
    name: str
    version: str
    size: int
    at: datetime

    @property
    def key(self) -> str:
        return names.inbox_prefix(self.site) + self.name

    @property
    def id(self) -> str:
        """A short identifier that is safe to log."""
        return hashlib.sha256(self.version.encode()).hexdigest()[:12]

    @property
    def tries_prefix(self) -> str:
        """The prefix of the markers that count unfinished attempts on this file."""
        return f"{names.TRIES_PREFIX}{self.id}/"

    @property
    def results_prefix(self) -> str:
        name = self.name.encode()[:NAME_BYTES].decode(errors="ignore")
        return f"{names.results_prefix(self.site)}{name}/{self.at:%Y%m%dT%H%M%SZ}-{self.id}/"


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    """Measure the files named in a batch of S3 notifications. Return a partial batch response."""
    batch = Batch(event, context)
    for record in batch.records:
        with batch.attempt(record):
            for file in _dropped_files(record):
                _answer(file)
    return batch.response()


def _dropped_files(record: Record) -> list[Dropped]:
    """Return the files in an S3 notification.

    S3's test message has no records, and the folders that the console makes are skipped.
    """
    environment, files = _environment(), []
    try:
        for notice in json.loads(record["body"]).get("Records", []):
            item = notice["s3"]["object"]
            key = unquote_plus(item["key"])
            _, site, name = key.split("/", 2)
            at = datetime.fromisoformat(notice["eventTime"])
            file = Dropped(site, name, str(item["versionId"]), int(item["size"]), at)
            if notice["s3"]["bucket"]["name"] != environment.inbox_bucket or file.key != key:
                drop("not the inbox", record)
            elif site not in environment.sites:
                drop("unknown site", record)
            elif file.size or not key.endswith("/"):
                files.append(file)
    except ValueError, KeyError, TypeError, AttributeError:
        drop("malformed", record)
    return files


def _answer(file: Dropped) -> None:
    """Write a file's result or refusal to the bucket, and then delete the file."""
    inbox = _bucket(_environment().inbox_bucket)
    version: dict[str, Any] = {"Bucket": inbox.name, "Key": file.key, "VersionId": file.version}
    try:
        body = inbox.client.get_object(**version)["Body"]
    except ClientError as error:
        if error.response["Error"]["Code"] not in ("NoSuchVersion", "NoSuchKey"):
            raise
        _answer_missing(inbox, file)
        return
    scratch = Path(gettempdir(), "pandfog-inbox")
    shutil.rmtree(scratch, ignore_errors=True)  # a call that was killed leaves its files
    out, scan = scratch / "out", scratch / "in" / _local_name(file.name)
    scan.parent.mkdir(parents=True)
    try:
        with body:
            refusal = _refusal_before_reading(inbox, file)
            if not refusal:
                bundle = _bundle(_bucket(_environment().bucket).published_model())
                with scan.open("wb") as copy:
                    shutil.copyfileobj(body, copy, 2**20)
                # This marker is left behind only if the file kills the function. Throttling and
                # outages leave none, so they don't count as attempts.
                mark: dict[str, Any] = {
                    "Bucket": inbox.name,
                    "Key": file.tries_prefix + uuid4().hex,
                }
                marked = inbox.client.put_object(**mark)
                refusal = _measure(scan, out, bundle)
                inbox.client.delete_object(**mark, VersionId=marked["VersionId"])
        if refusal:
            save_refusal(out, str(refusal).replace(f"{scan.parent}/", ""), None)
        # The report is uploaded last, because its presence means that the result is complete.
        for path in filter(Path.exists, (out / name for name in file_names(out))):
            inbox.put(file.results_prefix + path.name, path.read_bytes())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    inbox.client.delete_object(**version)
    logger.info(
        "answered", site=file.site, file=file.id, error=type(refusal).__name__ if refusal else None
    )
    count(Metric.INBOX_REFUSALS if refusal else Metric.INBOX_RESULTS)


def _answer_missing(inbox: Bucket, file: Dropped) -> None:
    """Report a file that was removed before it was measured.

    S3 may send a notification twice, so nothing is done if the file already has an answer.
    """
    answers = {file.results_prefix + name for name in (REPORT, ERROR)}
    if answers.isdisjoint(inbox.keys(file.results_prefix)):
        error = NotAScanError(
            "The file was removed from the inbox before it was measured", "Drop it again."
        )
        inbox.put(file.results_prefix + ERROR, error_json(str(error)))
        logger.warning("removed unanswered", site=file.site, file=file.id)
        count(Metric.INBOX_REFUSALS)


def _refusal_before_reading(inbox: Bucket, file: Dropped) -> PandfogError | None:
    """Return an error if the file is too large, or has killed the function too often."""
    if file.size > INBOX_MAX_BYTES:
        return ScanTooLargeError(
            f"The file has {file.size / 1e6:,.0f} MB, "
            f"past the inbox's limit of {INBOX_MAX_BYTES / 1e6:.0f}",
            TOO_LARGE_FIX,
        )
    if len(inbox.keys(file.tries_prefix)) >= INBOX_TRIES:
        return ScanError(
            "The function crashed, or ran out of memory or time, "
            f"in each of {INBOX_TRIES} tries on this file",
            TOO_LARGE_FIX,
        )
    return None


def _measure(scan: Path, out: Path, bundle: Bundle) -> PandfogError | None:
    """Measure a scan and save its result in `out`. Return the error if that fails."""
    try:
        volume = read_scan(scan)
        if (slices := volume.geometry.axial_shape[0]) > INBOX_MAX_SLICES:
            return ScanTooLargeError(
                f"The scan has {slices:,} slices, past the inbox's limit of {INBOX_MAX_SLICES:,}",
                TOO_LARGE_FIX,
            )
        result = segment(volume, model=bundle)
        placed = result.report.model_copy(update={"placement": Placement(edge=0, cloud=slices)})
        replace(result, report=placed).save(out)
    except PandfogError as error:
        return error
    except Exception as error:
        return InternalError(error)
    return None


def _local_name(name: str) -> str:
    """Make a safe file name from the last part of a key. Its suffix may name its format."""
    return (
        name.rpartition("/")[2]
        .replace("\0", "")
        .encode()[-200:]
        .decode(errors="ignore")
        .lstrip(".")
        or "scan"
    )


_environment = cache(InboxEnvironment.read)


@cache
def _bucket(name: str) -> Bucket:
    return Bucket(boto3.client("s3"), name)


@lru_cache(maxsize=1)
def _bundle(sha256: str | None) -> Bundle:
    """Load the published model with this hash, or the shipped model if there is none."""
    models = _bucket(_environment().bucket)
    return (
        proven_bundle(sha256, lambda: models.get(names.model_key(sha256)))
        if sha256
        else load_bundle()
    )
