"""Write one manifest of all the labelled CT that the shipped model learns from.

    python benchmarks/all_labels.py DATA OUT.csv [--stage choose|evaluate|ship]

`choose` holds the validation patients out, `evaluate` trains on them too, and `ship` also on the
test patients.
"""

import argparse
import csv
from pathlib import Path

VALIDATION = {"coronacases-003", "coronacases-006", "radiopaedia-9", "nsclc-005"}
VALIDATION |= {"healthy-2", "covid-2"}
COLUMNS = ("site", "patient", "split", "image", "lesion", "lung", "effusion", "slices")


def rows_of(folder):
    with (folder / "manifest.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            paths = {c: str((folder / row[c]).resolve()) for c in COLUMNS[3:] if row.get(c)}
            yield {c: row[c] for c in COLUMNS[:3] if c in row} | paths


def all_rows(data, stage):
    by_image = {}
    for folder, site in (("ct", None), ("effusion", "nsclc"), ("hospital", "covid-ct-md")):
        for row in rows_of(data / folder):
            by_image.setdefault(row["image"], {"site": site, "split": "train"}).update(row)
    rows = list(by_image.values())
    sirm = sorted({r["patient"] for r in rows if (r["site"], r["split"]) == ("sirm", "train")})
    for row in rows:
        if stage == "choose" and row["patient"] in {*VALIDATION, *sirm[::4]}:
            row["split"] = "val"
        elif stage == "ship":
            row["split"] = "train"
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stage", choices=("choose", "evaluate", "ship"), default="evaluate")
    options = parser.parse_args()
    with options.out.open("x", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(all_rows(options.data, options.stage))
