import json
import os
import platform
import sys
import tomllib
from pathlib import Path

import pytest

from pandfog.errors import SettingsError
from pandfog_infra import function_code
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import FUNCTIONS
from support import missing, program, run

ROOT = Path(__file__).parents[2]
ELF_AARCH64 = 183


@pytest.fixture(scope="module")
def assembly(tmp_path_factory):
    program("node")
    context = json.loads((ROOT / "cdk.json").read_text())["context"]
    context["pandfog"]["sites"].append({"name": "closed", "cloud": "never"})
    out = tmp_path_factory.mktemp("cdk.out")
    run(
        sys.executable,
        "-m",
        "pandfog_infra",
        env=os.environ | {"CDK_OUTDIR": str(out), "CDK_CONTEXT_JSON": json.dumps(context)},
    )
    return out


def resources(assembly, kind):
    template = json.loads((assembly / "pandfog.template.json").read_text())
    return [r["Properties"] for r in template["Resources"].values() if r["Type"] == f"AWS::{kind}"]


def test_the_template_has_the_queues_table_bucket_and_functions(assembly):
    queues = {queue["QueueName"]: queue for queue in resources(assembly, "SQS::Queue") if "QueueName" in queue}
    assert {name: (q.get("FifoQueue"), q["VisibilityTimeout"]) for name, q in queues.items()} == {
        "pandfog_example.fifo": (True, 30),
        "pandfog_closed.fifo": (True, 30),
        "pandfog-inference": (None, 180),
    }
    assert [
        len(resources(assembly, kind)) for kind in ("DynamoDB::Table", "S3::Bucket", "Lambda::EventSourceMapping")
    ] == [1, 1, 3]
    assert {(f["Handler"], *f["Architectures"]) for f in resources(assembly, "Lambda::Function")} == {
        (function.handler, "arm64") for function in FUNCTIONS.values()
    }
    run(
        Path(sys.executable).with_name("cfn-lint"), "--ignore-checks", "W3005", "--", assembly / "pandfog.template.json"
    )


def test_a_site_that_never_uses_the_cloud_may_not_write_to_it(assembly):
    policies = [json.dumps(policy) for policy in resources(assembly, "IAM::ManagedPolicy")]
    assert [("sites/example/" in p, "sites/closed/" in p, "PutObject" in p) for p in policies] == [
        (True, False, True),
        (False, True, False),
    ]


def test_each_bundle_is_arm64_and_fits_lambdas_limit(assembly):
    bundles = list(assembly.glob("asset.*"))
    assert len(bundles) == len(FUNCTIONS)
    for bundle in bundles:
        assert function_code.size_bytes(bundle) < 250 * 2**20
        assert {path.read_bytes()[18] for path in bundle.rglob("*.so")} == {ELF_AARCH64}
    assert sorted((bundle / "numpy").exists() for bundle in bundles) == [False, True]


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_each_bundle_needs_nothing_beside_itself(function, tmp_path):
    if sys.platform != "linux" or platform.python_version().rpartition(".")[0] != function_code.PYTHON:
        missing("Lambda's Python on Linux")
    function_code.build(function, tmp_path, platform=f"{platform.machine()}-manylinux_2_28")
    model = "from pandfog import bundle, inference; inference.check_known_answer(bundle.load_bundle())"
    code = f"import pkgutil; pkgutil.resolve_name('{function.handler}')(dict(Records=[]), None)"
    run(sys.executable, "-S", "-E", "-c", f"{code}; {model * function.ships_model}", cwd=tmp_path)


def test_the_functions_pins_follow_the_lock():
    locked = {f"{p['name']}=={p['version']}" for p in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}
    pinned = {
        line.split()[0]
        for file in (ROOT / "infra/pandfog_infra/pins").iterdir()
        for line in file.read_text().splitlines()
    }
    assert pinned
    assert pinned <= locked, "run `make pins`"


@pytest.mark.parametrize(
    ("sites", "reason"), [([{"name": "St Mary"}], "sites.0.name"), ([{"name": "a"}] * 2, "listed twice"), ([], "sites")]
)
def test_a_bad_site_list_is_refused(sites, reason):
    with pytest.raises(SettingsError, match=reason):
        TierConfig.read({"sites": sites})
