"""The cloud tier as the real CDK command line deploys it to moto, its functions under the real
runtime client.
"""

import json
import os
import platform
import sys
from pathlib import Path

import pytest

import lambda_runtime
from deployed import CONTEXT, DeployedStack
from pandfog_infra import function_code
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import FUNCTIONS
from support import missing, npm_install, run

CDK_CLI = "aws-cdk@2.1152.0"


@pytest.fixture(scope="session")
def cdk(tmp_path_factory):
    """Runs the CDK command line in a folder that holds only cdk.json, as a user with the installed
    package has.
    """
    folder = tmp_path_factory.mktemp("cdk")
    npm_install(folder / "cli", CDK_CLI)
    (folder / "cdk.json").write_text(
        json.dumps({"app": "python -m pandfog_infra", "context": CONTEXT})
    )
    quiet = {
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "CDK_DISABLE_VERSION_CHECK": "1",
        "CDK_HOME": str(folder / "home"),
    }
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def command(*arguments, variables=()):
        environment = os.environ | quiet | path | dict(variables)
        return run(
            folder / "cli/node_modules/.bin/cdk",
            *arguments,
            "--no-notices",
            "--no-lookups",
            cwd=folder,
            env=environment,
        )

    command.out = folder / "cdk.out"
    return command


@pytest.fixture(scope="session")
def assembly(cdk):
    """Synthesis fails on any finding of cdk-nag."""
    cdk("synth", "--quiet")
    return cdk.out


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    if (
        sys.platform != "linux"
        or platform.python_version().rpartition(".")[0] != function_code.PYTHON
    ):
        missing("Lambda's Python on Linux")
    folder, sites = tmp_path_factory.mktemp("bundles"), TierConfig.read(CONTEXT["pandfog"]).sites
    lambda_runtime.build(folder, FUNCTIONS, {site.name: site.policy() for site in sites})
    return folder


@pytest.fixture(scope="module")
def deployed(cdk, assembly, bundles, tmp_path_factory):
    with DeployedStack(tmp_path_factory.mktemp("deployed"), cdk, bundles) as stack:
        yield stack
