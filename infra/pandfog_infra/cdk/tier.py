"""The whole cloud tier, as one construct for any stack."""

from aws_cdk import CfnOutput, Environment, Stack, Stage, Token
from constructs import Construct

from pandfog_infra.account import BUCKET_OUTPUT
from pandfog_infra.cdk.alerts import Alerts
from pandfog_infra.cdk.broker import Broker
from pandfog_infra.cdk.inbox import Inbox
from pandfog_infra.cdk.inference import Inference
from pandfog_infra.cdk.monitoring import Monitoring
from pandfog_infra.cdk.site import Site
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import TierConfig


class CloudTier(Construct):
    def __init__(self, scope: Construct, name: str, *, config: TierConfig) -> None:
        super().__init__(scope, name)
        self.storage = storage = Storage(self, "Storage")
        self.alerts = alerts = Alerts(self, "Alerts", config=config)
        self.inference = Inference(self, "Inference", config=config, storage=storage, alerts=alerts)
        self.broker = Broker(
            self, "Broker", config=config, storage=storage, inference=self.inference, alerts=alerts
        )
        self.inbox = None
        if any(site.inbox for site in config.sites):
            self.inbox = Inbox(self, "Inbox", config=config, storage=storage, alerts=alerts)
        groups = {
            group: self._stack_for(group)
            for group in dict.fromkeys(s.group for s in config.sites)
            if group
        }
        self.sites = {
            site.name: Site(
                groups[site.group] if site.group else self,
                f"Site-{site.name}",
                fleet=config.fleet,
                config=site,
                storage=storage,
                broker=self.broker,
                alerts=alerts,
                inbox=self.inbox,
            )
            for site in config.sites
        }
        handlers = [part.handler for part in (self.broker, self.inference, self.inbox) if part]
        self.monitoring = Monitoring(
            self, "Monitoring", fleet=config.fleet, handlers=handlers, alerts=alerts
        )
        CfnOutput(self, "BucketName", key=BUCKET_OUTPUT, value=storage.bucket.bucket_name)
        CfnOutput(self, "TopicArn", key="AlertsTopic", value=alerts.topic.topic_arn)

    def _stack_for(self, group: str) -> Stack:
        own = Stack.of(self)
        account, region = (
            None if Token.is_unresolved(value) else value for value in (own.account, own.region)
        )
        return Stack(
            Stage.of(self),
            f"{own.node.id}-sites-{group}",
            description="More sites of PANDFOG's cloud tier",
            env=Environment(account=account, region=region),
        )
