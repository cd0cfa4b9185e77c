"""The cloud's worker."""

from constructs import Construct

from pandfog.fog import names
from pandfog_functions.environment import InferenceEnvironment
from pandfog_infra.cdk.compute import Handler, dead_letters, feed
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import INFERENCE


class Inference(Construct):
    def __init__(self, scope: Construct, name: str, *, config: TierConfig, storage: Storage) -> None:
        super().__init__(scope, name)
        bucket, jobs = storage.bucket, names.job_prefix("*", "*")
        self.dead_letters = dead_letters(self, fifo=False)
        self.queue = feed(self, names.inference_queue(config.fleet), INFERENCE, self.dead_letters)
        self.handler = Handler(
            self, "Handler", spec=INFERENCE, environment=InferenceEnvironment(bucket=bucket.bucket_name)
        )
        self.handler.consume(self, self.queue, concurrency=config.concurrency)
        self.handler.allow(
            ["s3:GetObject"], [bucket.arn_for_objects(f"{prefix}*") for prefix in (jobs, names.MODELS_PREFIX)]
        )
        self.handler.allow(["s3:PutObject"], [bucket.arn_for_objects(f"{jobs}{names.LABELS}/*")])
        self.handler.allow(["s3:ListBucket"], [bucket.bucket_arn])  # without it, S3 answers 403 for a key that is gone
