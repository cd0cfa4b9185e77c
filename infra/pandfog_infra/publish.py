"""Rolling a model out: the bundle under its hash, then the pointer that gateways follow."""

import re
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError

from pandfog.bundle import load_bundle
from pandfog.errors import FogError
from pandfog.fog.names import CURRENT_MODEL_KEY, model_key
from pandfog.inference import check_known_answer, proven_bundle

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


def publish(s3: "S3Client", bucket: str, wanted: str) -> tuple[str, str | None]:
    """Publish a bundle given by its path, its hash or as 'shipped'. Returns its hash, and the one before it."""

    def get(key: str) -> bytes:
        try:
            return s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        except s3.exceptions.NoSuchKey as error:
            raise FileNotFoundError(key) from error

    try:
        if re.fullmatch("[0-9a-f]{64}", wanted):
            bundle = proven_bundle(wanted, lambda: get(model_key(wanted)))
        else:
            check_known_answer(bundle := load_bundle(None if wanted == "shipped" else wanted))
        try:
            before = get(CURRENT_MODEL_KEY).decode()
        except FileNotFoundError:
            before = None
        s3.put_object(Bucket=bucket, Key=model_key(bundle.sha256), Body=bundle.content)
        s3.put_object(Bucket=bucket, Key=CURRENT_MODEL_KEY, Body=bundle.sha256.encode())
    except (BotoCoreError, ClientError) as error:
        raise FogError(f"Publishing failed: {error}", "Check the bucket's name and your AWS credentials.") from error
    return bundle.sha256, before
