"""The bucket, for slabs in passing and for published models, and the broker's table."""

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_s3 as s3
from constructs import Construct

from pandfog.fog.names import SITES_PREFIX
from pandfog_infra.functions import TABLE_KEY


class Storage(Construct):
    def __init__(self, scope: Construct, name: str) -> None:
        super().__init__(scope, name)
        day = Duration.days(1)
        self.bucket = s3.Bucket(
            self,
            "Bucket",
            encryption=s3.BucketEncryption.S3_MANAGED,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            removal_policy=RemovalPolicy.RETAIN,  # published models outlive the stack
            lifecycle_rules=[
                s3.LifecycleRule(id="slabs", prefix=SITES_PREFIX, expiration=day),
                s3.LifecycleRule(id="uploads", abort_incomplete_multipart_upload_after=day),
            ],
        )
        self.table = dynamodb.Table(
            self,
            "Schedules",
            partition_key=dynamodb.Attribute(name=TABLE_KEY, type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            removal_policy=RemovalPolicy.DESTROY,  # agents rebuild it
        )
