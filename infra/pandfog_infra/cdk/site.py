"""One clinic: its queue to the broker, and what its boxes may do."""

from aws_cdk import Stack
from aws_cdk import aws_iam as iam
from constructs import Construct

from pandfog.fog import names
from pandfog_infra.cdk.broker import Broker
from pandfog_infra.cdk.compute import feed
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import SiteConfig
from pandfog_infra.functions import BROKER


class Site(Construct):
    def __init__(
        self, scope: Construct, name: str, *, fleet: str, config: SiteConfig, storage: Storage, broker: Broker
    ) -> None:
        super().__init__(scope, name)
        self.queue = feed(self, names.site_queue(fleet, config.name), BROKER, broker.dead_letters)
        broker.handler.consume(self, self.queue)
        bucket, prefix = storage.bucket, names.site_prefix(config.name)
        agent_queues = Stack.of(self).format_arn(service="sqs", resource=names.agent_queue(fleet, config.name, "*"))
        # By hand, because CDK's grants on a prefix allow listing the whole bucket.
        statements = [
            iam.PolicyStatement(actions=["sqs:GetQueueUrl", "sqs:SendMessage"], resources=[self.queue.queue_arn]),
            iam.PolicyStatement(
                actions=["sqs:CreateQueue", "sqs:ReceiveMessage", "sqs:DeleteMessage"], resources=[agent_queues]
            ),
            iam.PolicyStatement(
                actions=["s3:GetObject"], resources=[bucket.arn_for_objects(f"{names.MODELS_PREFIX}*")]
            ),
            iam.PolicyStatement(
                actions=["s3:ListBucket"],
                resources=[bucket.bucket_arn],
                conditions={"StringLike": {"s3:prefix": [f"{prefix}*", names.CURRENT_MODEL_KEY]}},
            ),
        ]
        if config.cloud != "never":
            actions = ["s3:PutObject", "s3:GetObject", "s3:DeleteObject"]
            statements.append(iam.PolicyStatement(actions=actions, resources=[bucket.arn_for_objects(f"{prefix}*")]))
        self.policy = iam.ManagedPolicy(self, "Policy", statements=statements)
