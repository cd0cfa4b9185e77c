"""The CDK app: `python -m pandfog_infra`, as `cdk.json` has it."""

import json
import os
import sys
from pathlib import Path

from pandfog.errors import PandfogError
from pandfog_infra.config import TierConfig


def synthesise() -> str:
    from aws_cdk import App, Stack

    from pandfog_infra.cdk.tier import CloudTier

    # The CDK command line hands the context over; without it, this reads the same file.
    alone = "CDK_OUTDIR" not in os.environ
    context = (
        json.loads(Path("cdk.json").read_text("utf-8-sig")).get("context")
        if alone and Path("cdk.json").exists()
        else None
    )
    app = App(context=context, outdir="cdk.out" if alone else None)
    config = TierConfig.read(app.node.try_get_context("pandfog"))
    CloudTier(Stack(app, config.fleet, description="PANDFOG's cloud tier"), "Tier", config=config)
    return app.synth().directory


if __name__ == "__main__":
    try:
        print(f"Synthesised into {synthesise()}", file=sys.stderr)
    except PandfogError as error:
        sys.exit(f"error: {error}")
