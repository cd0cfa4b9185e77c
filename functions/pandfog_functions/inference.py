"""The inference function: it labels slabs that a gateway has put in S3."""

from functools import cache, lru_cache
from typing import Any

import obstore
from obstore.store import S3Store

from pandfog.errors import PandfogError
from pandfog.fog import names
from pandfog.fog.messages import TO_FUNCTION, Invoke
from pandfog.inference.bundle import Bundle
from pandfog.inference.runtime import proven_bundle
from pandfog.storage.slab_store import METADATA_KEY, SlabResult, chunk_key, label_slab, result_key
from pandfog_functions.environment import InferenceEnvironment
from pandfog_functions.metrics import Metric
from pandfog_functions.records import Batch, count, logger


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    """Label the slabs named in a batch of SQS messages. Return a partial batch response."""
    batch = Batch(event, context)
    for invoke, record in batch.messages(TO_FUNCTION):
        with batch.attempt(record):
            for index in invoke.slabs:
                _label(invoke, index)
    return batch.response()


def _label(invoke: Invoke, index: int) -> None:
    """Label one slab, and put the result or the error beside it in S3."""
    prefix = names.job_prefix(invoke.site, invoke.job)
    try:
        bundle = _bundle(invoke.model)
        metadata, chunk = _get(prefix + METADATA_KEY), _get(prefix + chunk_key(index))
        result, _ = label_slab(metadata, chunk, invoke.job, index, bundle, by=names.CLOUD)
    except FileNotFoundError:  # the job was finished meanwhile, and its gateway took the slabs back
        logger.info("slab gone", site=invoke.site, job=invoke.job, slab=index)
        return
    except PandfogError as error:
        result = SlabResult(
            job=invoke.job,
            slab=index,
            model=invoke.model,
            by=names.CLOUD,
            error=type(error).__name__,
        )
    obstore.put(_bucket(), prefix + result_key(index), result.to_bytes())
    logger.info("slab done", site=invoke.site, job=invoke.job, slab=index, error=result.error)
    count(Metric.FAILED_SLABS if result.error else Metric.CLOUD_SLABS)


@cache
def _bucket() -> S3Store:
    return S3Store(InferenceEnvironment.read().bucket)


def _get(key: str) -> bytes:
    return bytes(obstore.get(_bucket(), key).bytes())


@lru_cache(maxsize=2)
def _bundle(sha256: str) -> Bundle:
    return proven_bundle(sha256, lambda: _get(names.model_key(sha256)))
