"""The broker function."""

from aws_cdk import Aws, Stack
from constructs import Construct

from pandfog.fog import names
from pandfog.fog.policy import CloudSpeed
from pandfog_functions.environment import BrokerEnvironment
from pandfog_infra.cdk.compute import Handler, dead_letters
from pandfog_infra.cdk.inference import Inference
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import BROKER


class Broker(Construct):
    def __init__(
        self, scope: Construct, name: str, *, config: TierConfig, storage: Storage, inference: Inference
    ) -> None:
        super().__init__(scope, name)
        environment = BrokerEnvironment(
            fleet=config.fleet,
            table=storage.table.table_name,
            queue_url_prefix=f"https://sqs.{Aws.REGION}.{Aws.URL_SUFFIX}/{Aws.ACCOUNT_ID}/",
            sites={site.name: site.policy() for site in config.sites},
            cloud=CloudSpeed(concurrency=config.concurrency),
        )
        self.dead_letters = dead_letters(self, fifo=True)
        self.handler = Handler(self, "Handler", spec=BROKER, environment=environment)
        self.handler.allow(["dynamodb:GetItem", "dynamodb:PutItem"], [storage.table.table_arn])
        agent_queues = Stack.of(self).format_arn(service="sqs", resource=names.agent_queue(config.fleet, "*", "*"))
        self.handler.allow(["sqs:SendMessage"], [agent_queues, inference.queue.queue_arn])
