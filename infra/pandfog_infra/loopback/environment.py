"""The environment that keeps the loopback stack's processes away from real AWS."""

import os

REGION = "us-east-1"
DUMMY_KEY = "loopback"


def offline_environment(endpoint: str) -> dict[str, str]:
    """Return this process's variables, with moto in place of the user's AWS setup and proxies."""
    kept = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith("AWS_") and not k.upper().endswith("_PROXY")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": DUMMY_KEY,
        "AWS_SECRET_ACCESS_KEY": DUMMY_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "*",
        "OPENBLAS_NUM_THREADS": "1",
    }
