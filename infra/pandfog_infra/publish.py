"""Rolling a model out: the bundle under its hash, then the pointer that gateways follow."""

import re

from pandfog.fog.bucket import Bucket
from pandfog.fog.names import CURRENT_MODEL_KEY, model_key
from pandfog.inference.bundle import load_bundle
from pandfog.inference.runtime import check_every_network, proven_bundle


def publish(bucket: Bucket, wanted: str) -> tuple[str, str | None]:
    """Publish a bundle given by its path, by its hash or as 'shipped'.

    Return its hash, and the hash of the model that was published before it.
    """
    if re.fullmatch("[0-9a-f]{64}", wanted):
        bundle = proven_bundle(wanted, lambda: bucket.get(model_key(wanted)))
    else:
        bundle = load_bundle(wanted)
        check_every_network(bundle)
    before = bucket.published_model()
    bucket.put(model_key(bundle.sha256), bundle.content)
    bucket.put(CURRENT_MODEL_KEY, bundle.sha256.encode())
    return bundle.sha256, before
