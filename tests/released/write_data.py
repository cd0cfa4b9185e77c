"""Run by release 0.1.0, commit 152ae2c: fills a folder with what its users would have stored, from
phantoms.
"""

import io
import json
import sys
from pathlib import Path

from exports import datasets, save, write_nifti, write_series
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.gateway import Gateway
from pandfog_edge.studies import Studies
from pandfog_edge.watch import Watcher
from pandfog_edge.web.access_file import open_access
from pandfog_edge.web.accounts import Account, Accounts
from pandfog_edge.web.audit import Audit

from pandfog.fog.settings import load_settings
from pandfog.phantom import chest_phantom
from pandfog_edge import intake, journal
from pandfog_edge.delivery import Courier
from pandfog_edge.status import read_status

assert journal.FORMAT_VERSION == 2, "this is not the released code"
home, phantom = Path(sys.argv[1]), chest_phantom(1, slices=40, side=160)
data = DataFolder(load_settings(home / "pandfog.toml"))
gateway, studies, jobs = Gateway("box", data), Studies(data), {}


def measure():
    while gateway.store_next() or gateway.finish_next() or gateway.take_over():
        pass
    Courier(data).deliver()


def send(images):
    for image in images:
        image.save_as(file := io.BytesIO(), enforce_file_format=True)
        job = studies.receive(image, file.getvalue())
    return job


write_nifti(home / "inbox" / "watched.nii.gz", *phantom)
watcher = Watcher(home / "inbox", data, studies)
while not data.journal.recent(1):
    watcher.look()
jobs["watched"] = data.journal.recent(1)[0].id
jobs["first"] = intake.take_in(data, write_series(home / "first", *phantom)).id
jobs["refused"] = intake.take_in(
    data, write_series(home / "knee", *phantom, Modality="MR", StudyInstanceUID="2.25.3")
).id
jobs["sent"] = send(images := list(datasets(*phantom, PatientID="P2", StudyInstanceUID="2.25.4")))
save(home / "sent", images)
while data.journal.undelivered("receiving"):
    studies.close_quiet()
measure()
jobs["redo"] = intake.redo(data, data.journal.get(jobs["first"]), urgent=False, series=None).id
measure()

later = write_series(home / "later", *phantom, StudyInstanceUID="2.25.5", StudyDate="20200401")
jobs["computing"] = intake.take_in(data, later).id
gateway.store_next()
gateway.take_over()
jobs["received"] = intake.take_in(data, write_nifti(home / "waiting.nii", *phantom)).id
jobs["receiving"] = send(datasets(*phantom, PatientID="P3", StudyInstanceUID="2.25.6"))

database = open_access(data.root)
accounts = Accounts(database)
secret = accounts.issue(Account(name="ris", kind="program", scopes=["read", "submit", "admin"]))
accounts.issue(Account(name="ana", scopes=["read", "admin"]))
accounts.set_password("ana", "a password of my own")
accounts.grant("a token", "ris", ["read"], 3600)
Audit(database).note("ana", "127.0.0.1", "saw", jobs["first"])

statuses = {
    status.job: status.model_dump(mode="json")
    for status in read_status(data, data.journal.recent(99)).jobs
}
print(json.dumps({"secret": secret, "jobs": {name: statuses[job] for name, job in jobs.items()}}))
