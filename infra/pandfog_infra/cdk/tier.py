"""The whole cloud tier, as one construct for any stack."""

from aws_cdk import CfnOutput
from constructs import Construct

from pandfog_infra.cdk.broker import Broker
from pandfog_infra.cdk.inference import Inference
from pandfog_infra.cdk.site import Site
from pandfog_infra.cdk.storage import Storage
from pandfog_infra.config import TierConfig


class CloudTier(Construct):
    def __init__(self, scope: Construct, name: str, *, config: TierConfig) -> None:
        super().__init__(scope, name)
        self.storage = storage = Storage(self, "Storage")
        self.inference = Inference(self, "Inference", config=config, storage=storage)
        self.broker = Broker(self, "Broker", config=config, storage=storage, inference=self.inference)
        self.sites = {
            site.name: Site(
                self, f"Site-{site.name}", fleet=config.fleet, config=site, storage=storage, broker=self.broker
            )
            for site in config.sites
        }
        CfnOutput(self, "BucketName", key="Bucket", value=storage.bucket.bucket_name)
        for site_name, site in self.sites.items():
            CfnOutput(
                site, "PolicyArn", value=site.policy.managed_policy_arn, description=f"For the boxes of {site_name}"
            )
