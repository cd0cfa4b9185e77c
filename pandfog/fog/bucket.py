"""An S3 bucket through boto3, and the published model in it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pandfog.fog.names import CURRENT_MODEL_KEY

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass(frozen=True)
class Bucket:
    """An S3 bucket whose objects are read and written as bytes."""

    client: S3Client
    name: str

    def get(self, key: str) -> bytes:
        """Read an object. Raises `FileNotFoundError` if there is none."""
        try:
            return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
        except self.client.exceptions.NoSuchKey as error:
            raise FileNotFoundError(key) from error

    def put(self, key: str, content: bytes) -> None:
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def keys(self, prefix: str) -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), 1000):
            self.client.delete_objects(
                Bucket=self.name,
                Delete={"Objects": [{"Key": key} for key in keys[start : start + 1000]]},
            )

    def published_model(self) -> str | None:
        """The hash of the published model, or None if there is none.

        The key is listed first, because S3 tells "absent" from "forbidden" only to those who may
        list the whole bucket.
        """
        return (
            self.get(CURRENT_MODEL_KEY).decode().strip() if self.keys(CURRENT_MODEL_KEY) else None
        )
