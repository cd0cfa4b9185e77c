"""For a sender with no gateway: a file in `inbox/SITE/` gets a result folder, or `error.json`, in `results/SITE/`.

The bucket keeps versions, so a file is not lost when another is dropped under its name. Names and causes may say who
the patient is, and are never logged.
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
"""Of a file's name, what its results' key can hold."""
TOO_LARGE_FIX = "Send the chest series alone, or send the scan through a gateway."

silence_pydicom()


@dataclass(frozen=True)
class Dropped:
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
        return hashlib.sha256(self.version.encode()).hexdigest()[:12]

    @property
    def tries_prefix(self) -> str:
        return f"{names.TRIES_PREFIX}{self.id}/"

    @property
    def results_prefix(self) -> str:
        name = self.name.encode()[:NAME_BYTES].decode(errors="ignore")
        return f"{names.results_prefix(self.site)}{name}/{self.at:%Y%m%dT%H%M%SZ}-{self.id}/"


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    batch = Batch(event, context)
    for record in batch.records:
        with batch.attempt(record):
            for file in _dropped_files(record):
                _answer(file)
    return batch.response()


def _dropped_files(record: Record) -> list[Dropped]:
    """S3's test message has no records, and the console's folders are no files."""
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
            if not (refusal := _refusal_unread(inbox, file)):
                bundle = _bundle(_bucket(_environment().bucket).published_model())
                with scan.open("wb") as copy:
                    shutil.copyfileobj(body, copy, 2**20)
                # The mark outlasts the call only if the file kills it. Throttles and outages leave none.
                mark: dict[str, Any] = {
                    "Bucket": inbox.name,
                    "Key": file.tries_prefix + uuid4().hex,
                }
                marked = inbox.client.put_object(**mark)
                refusal = _measure(scan, out, bundle)
                inbox.client.delete_object(**mark, VersionId=marked["VersionId"])
        if refusal:
            save_refusal(out, str(refusal).replace(f"{scan.parent}/", ""), None)
        for path in filter(
            Path.exists, (out / name for name in file_names(out))
        ):  # the report is last, and says "complete"
            inbox.put(file.results_prefix + path.name, path.read_bytes())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    inbox.client.delete_object(**version)
    logger.info(
        "answered", site=file.site, file=file.id, error=type(refusal).__name__ if refusal else None
    )
    count(Metric.INBOX_REFUSALS if refusal else Metric.INBOX_RESULTS)


def _answer_missing(inbox: Bucket, file: Dropped) -> None:
    """S3 may tell of a file twice. But one that is gone with no answer was removed by someone else."""
    if {file.results_prefix + name for name in (REPORT, ERROR)}.isdisjoint(
        inbox.keys(file.results_prefix)
    ):
        reason = str(
            NotAScanError(
                "The file was removed from the inbox before it was measured", "Drop it again."
            )
        )
        inbox.put(file.results_prefix + ERROR, error_json(reason))
        logger.warning("removed unanswered", site=file.site, file=file.id)
        count(Metric.INBOX_REFUSALS)


def _refusal_unread(inbox: Bucket, file: Dropped) -> PandfogError | None:
    if file.size > INBOX_MAX_BYTES:
        return ScanTooLargeError(
            f"The file has {file.size / 1e6:,.0f} MB, past the inbox's limit of {INBOX_MAX_BYTES / 1e6:.0f}",
            TOO_LARGE_FIX,
        )
    if len(inbox.keys(file.tries_prefix)) >= INBOX_TRIES:
        return ScanError(
            f"The function crashed, or ran out of memory or time, in each of {INBOX_TRIES} tries on this file",
            TOO_LARGE_FIX,
        )
    return None


def _measure(scan: Path, out: Path, bundle: Bundle) -> PandfogError | None:
    """What is wrong with the file, if anything."""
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
    """The last part of a key, as a file's name: its end says whether it is NIfTI."""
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
    models = _bucket(_environment().bucket)
    return (
        proven_bundle(sha256, lambda: models.get(names.model_key(sha256)))
        if sha256
        else load_bundle()
    )
