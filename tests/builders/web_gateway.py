"""A gateway with its web API as a process, and a client of it, for tests and benchmarks."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from shutil import which

import httpx2
import numpy as np
import tomli_w
from playwright.sync_api import sync_playwright

from pandfog.fog.settings import load_settings
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.web.auth.access_file import open_access
from pandfog_edge.web.auth.accounts import Account, Accounts

OWN_PAGE = {"x-pandfog-page": "1"}
PASSWORD = "a password of my own"


class WebGateway:
    def __init__(self, folder, verify=True, **gateway):
        gateway = (
            {"min_free_gb": 0, "quiet_s": 0.5}
            | gateway
            | {"web": {"port": 0} | gateway.get("web", {})}
        )
        self.settings, self.log, self._verify = (
            Path(folder, "pandfog.toml"),
            Path(folder, "agent.log"),
            verify,
        )
        self.settings.write_text(tomli_w.dumps({"name": "box", "gateway": gateway}))
        self.data = DataFolder(load_settings(self.settings))
        self.accounts = Accounts(open_access(self.data.root))

    def __enter__(self):
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "pandfog_cli", "agent", "-s", self.settings]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while '"started"' not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)
        (line,) = (line for line in self.log.read_text().splitlines() if '"url"' in line)
        self.url = json.loads(line)["url"].rstrip("/")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def stranger(self, **options):
        return httpx2.Client(
            base_url=self.url, timeout=120, trust_env=False, verify=self._verify, **options
        )

    def secret(self, name, *scopes):
        return self.accounts.issue(Account(name=name, kind="program", scopes=scopes))

    def program(self, name, *scopes):
        client = self.stranger()
        given = client.post(
            "/oauth/token",
            data={"grant_type": "client_credentials"},
            auth=(name, self.secret(name, *scopes)),
        )
        client.headers["authorization"] = f"Bearer {given.json()['access_token']}"
        return client

    def person(self, name, *scopes):
        self.accounts.issue(Account(name=name, scopes=scopes))
        self.accounts.set_password(name, PASSWORD)
        client = self.stranger(headers=OWN_PAGE)
        client.post("/login", json={"name": name, "password": PASSWORD}).raise_for_status()
        return client


def statuses(client, job):
    """Each status that the job's event stream gives, up to its end."""
    with client.stream("GET", f"/jobs/{job}/events") as events:
        return [json.loads(line[5:]) for line in events.iter_lines() if line.startswith("data:")]


def measured(client, content, **options):
    return statuses(
        client, client.post("/jobs", content=content, **options).raise_for_status().json()["job"]
    )[-1]


@contextmanager
def chromium():
    """The system's own, which can reach loopback alone."""
    alone = [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=which("chromium"), args=alone) as browser,
    ):
        yield browser


class Reader:
    """Reviews one job through the API, as the page does."""

    def __init__(self, client, job):
        self.client, self.path = client, f"/jobs/{job}"
        self.shape = client.get(f"{self.path}/view").json()["shape"]
        self.look()

    def look(self):
        self.draft = self.client.get(f"{self.path}/draft").raise_for_status().json()
        return self.draft

    def post(self, route, **body):
        seen = {key: self.draft[key] for key in ("version", "digest")}
        return self.client.post(f"{self.path}/{route}", json=seen | body)

    def edit(self, **edit):
        self.draft = self.post("draft/edits", shape=self.shape, edit=edit).raise_for_status().json()
        return self.draft

    def paint(self):
        """Add a ball of consolidation to the phantom's left lung."""
        middle = np.multiply(self.shape, (0.55, 0.45, 0.73)).tolist()
        return self.edit(tool="brush", to="consolidation", path=[middle], radius_mm=20)

    def decide(self, state, comment=""):
        status = self.post("versions", state=state, comment=comment).raise_for_status().json()
        self.look()
        return status

    def file(self, name, **query):
        return self.client.get(f"{self.path}/files/{name}", params=query).raise_for_status()
