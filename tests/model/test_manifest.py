import numpy as np
import pytest

from builders.scans import write_nifti
from pandfog.errors import SettingsError
from pandfog_model.data.manifest import read_manifest


def rewritten(manifest, change):
    (path := manifest.with_name("changed.csv")).write_bytes(
        change(manifest.read_text("utf-8")).encode()
    )
    return path


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(",", ";") + "\r\n;;;;;\r\n",
        lambda text: (
            "My scans\n\n"
            + text.replace(",", " , ").replace("site", "Site").replace("train", "Train")
        ),
        lambda text: text.replace(",", "\t").replace("0.nii", ".\\0.nii"),
    ],
)
def test_as_spreadsheets_save_it(manifest, change):
    def essence(path):
        return [(r.site, r.patient, r.image, r.lesion, r.lung) for r in read_manifest(path)]

    assert essence(rewritten(manifest, change)) == essence(manifest)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1-lesion.nii", "gone.nii", "line 3: .*gone.nii does not exist"),
        ("p2", "p0", "line 4: patient p0 is in both train and test"),
        ("p0,train", "p0,trian", "line 2: the split is 'trian'"),
        ("0-lesion.nii", "small.nii", "line 2: .*small.nii is not on its image's grid"),
        ("0-lesion.nii", "0.nii", "line 2: .*0.nii holds the label"),
        ("lesion,", "mask,", "no header row"),
    ],
)
def test_a_bad_row_is_named(manifest, old, new, message):
    write_nifti(manifest.with_name("small.nii"), np.zeros((128, 128, 20), "u1"), np.eye(4))
    with pytest.raises(SettingsError, match=message):
        read_manifest(rewritten(manifest, lambda text: text.replace(old, new)))[0].load()
