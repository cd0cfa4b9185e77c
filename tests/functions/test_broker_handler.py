import json
import sys
from time import time

import boto3
import pytest
from botocore.exceptions import ClientError
from moto import mock_aws

from pandfog.fog.messages import Address, Heartbeat, Offer, OfferedJob
from pandfog_functions.broker import handler
from pandfog_functions.broker.schedule import Schedule
from pandfog_functions.broker.table import ScheduleTable
from pandfog_functions.environment import BrokerEnvironment
from pandfog_infra.loopback.stack import create_table
from support import run

HEARTBEAT = Heartbeat(agent="w", boot="b" * 32, megapixels_per_s=1, interval_s=30).model_dump_json()


@pytest.fixture
def table(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with mock_aws():
        create_table(boto3.client("dynamodb"), "schedules")
        url = boto3.client("sqs").create_queue(QueueName="f-inference")["QueueUrl"]
        (sites := tmp_path / "sites.json").write_text('{"north": {}, "south": {}}')
        environment = BrokerEnvironment(
            fleet="f",
            table="schedules",
            queue_url_prefix=url.removesuffix("f-inference"),
            sites_file=sites,
        )
        for name, value in environment.variables().items():
            monkeypatch.setenv(name, value)
        handler._broker.cache_clear()
        yield ScheduleTable(boto3.client("dynamodb"), "schedules")


def record(body, site="north", age_s=0):
    sent = str(round(1000 * (time() - age_s)))
    return {
        "messageId": site,
        "body": body,
        "attributes": {"SentTimestamp": sent},
        "eventSourceARN": f"arn:aws:sqs:r:1:f_{site}.fifo",
    }


def test_bad_messages_are_counted_and_block_nothing(table, capsys):
    other = HEARTBEAT.replace('"w"', '"x"')
    bad = [
        *(
            record(body)
            for body in (
                "",
                "{",
                "[" * 50_000,
                other.replace('"version":1', '"version":2'),
                other + " " * 250_000,
            )
        ),
        record(other.replace('"megapixels_per_s":1.0', '"megapixels_per_s":NaN')),
        record(other, age_s=100),
        record(other, site="west"),
    ]
    handler.handler({"Records": [*bad, record(HEARTBEAT), record(HEARTBEAT)]}, None)
    assert list(table.load("north")[0].workers) == ["w"]
    assert capsys.readouterr().out.count('"DroppedMessages":[1.0]') == len(bad)


def test_the_queue_says_which_site_speaks(table):
    job = OfferedJob(
        job="a" * 32,
        token="a" * 32,
        model="0" * 64,
        slab_megapixels=1,
        slab_bytes=1,
        waiting=[0],
        uploaded=[0],
    )
    offer = Offer(
        agent="g",
        boot="b" * 32,
        address=Address(host="g", port=1, fingerprint="0" * 64),
        uplink_bytes_per_s=1,
        jobs=[job],
    )
    handler.handler(
        {"Records": [record(json.dumps(offer.model_dump() | {"site": "north"}), site="south")]},
        None,
    )
    (message,) = boto3.client("sqs").receive_message(QueueUrl="f-inference")["Messages"]
    assert json.loads(message["Body"])["site"] == "south"
    assert table.load("north")[0] == Schedule()


def test_only_the_site_whose_store_failed_comes_again(table, monkeypatch):
    store = ScheduleTable.store
    monkeypatch.setattr(
        ScheduleTable, "store", lambda self, site, *more: store(self, {"south": site}[site], *more)
    )
    response = handler.handler(
        {"Records": [record(HEARTBEAT), record(HEARTBEAT, site="south")]}, None
    )
    assert response == {"batchItemFailures": [{"itemIdentifier": "north"}]}
    assert list(table.load("south")[0].workers) == ["w"]


def test_a_writer_that_read_an_old_schedule_fails(table):
    schedule, revision = table.load("north")
    table.store("north", schedule, revision)
    with pytest.raises(ClientError, match="ConditionalCheckFailed"):
        table.store("north", schedule, revision)


def test_it_loads_no_numpy():
    loaded = run(
        sys.executable,
        "-c",
        "import sys, pandfog_functions.broker.handler; print('numpy' in sys.modules)",
    )
    assert loaded.stdout == "False\n"
