"""The cloud's worker."""

from constructs import Construct

from pandfog.fog import names
from pandfog.fog.messages import STALE_AFTER_S
from pandfog_functions.environment import InferenceEnvironment
from pandfog_infra.cdk.alerts import Alerts
from pandfog_infra.cdk.compute import CONSUME, Handler, dead_letters, feed
from pandfog_infra.cdk.monitoring import watch_function, watch_queue
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import INFERENCE


class Inference(Construct):
    def __init__(
        self, scope: Construct, name: str, *, config: TierConfig, storage: Storage, alerts: Alerts
    ) -> None:
        super().__init__(scope, name)
        bucket, jobs = storage.bucket, names.job_prefix("*", "*")
        self.dead_letters = dead_letters(self, config.fleet, INFERENCE)
        self.queue = feed(self, names.inference_queue(config.fleet), INFERENCE, self.dead_letters)
        environment = InferenceEnvironment(fleet=config.fleet, bucket=bucket.bucket_name)
        self.handler = handler = Handler(
            self, "Handler", spec=INFERENCE, environment=environment, sites={}
        )
        handler.allow(CONSUME, [self.queue.queue_arn])
        handler.consume(self, self.queue, concurrency=config.concurrency)
        handler.role.add_to_principal_policy(storage.reading_models(handler.role))
        for action, part in (("s3:GetObject", names.SLABS), ("s3:PutObject", names.LABELS)):
            objects = [bucket.arn_for_objects(f"{jobs}{part}/*")]
            handler.allow(
                [action], objects, wildcard="It serves every site, and jobs have random names."
            )
        handler.allow(
            ["s3:ListBucket"], [bucket.bucket_arn]
        )  # without it, S3 answers 403 for a key that is gone
        watch_function(handler, self.dead_letters, alerts)
        watch_queue(self.queue, INFERENCE.name, round(STALE_AFTER_S), alerts)
