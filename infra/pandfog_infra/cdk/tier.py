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
    """PANDFOG's cloud tier: its storage, functions, sites, alarms and dashboard.

    Constructing it builds the functions' code, which fetches wheels from the package index. Each
    group of sites gets a stack of its own, beside the stack that holds this construct.

    Args:
        scope: The stack, or a construct in it, that holds the tier.
        name: The construct id. Changing it replaces the deployed resources.
        config: The fleet's name, sites and limits. Its `training` is not used here.

    Attributes:
        storage: The bucket for slabs and models, and the broker's table.
        alerts: The SNS topic that alarms and the budget publish to, as `alerts.topic`.
        inference: The inference function and its queue.
        broker: The broker function.
        inbox: The inbox function and its bucket, or None if no site has an inbox.
        sites: Each site's construct, by the site's name.
        monitoring: The dashboard.

    Raises:
        FogError: A function's libraries can't be fetched, or it exceeds Lambda's size limit.
    """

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
        group_names = dict.fromkeys(site.group for site in config.sites if site.group)
        groups = {group: self._stack_for(group) for group in group_names}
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
        """Make the stack for a group of sites, in the same account and region as the tier."""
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
