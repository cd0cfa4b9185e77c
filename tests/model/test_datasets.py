"""Each published layout is made here from one phantom, and must come back as that phantom."""

import json

import nibabel as nib
import numpy as np
import pytest

from pandfog.errors import SettingsError
from pandfog_model.data.datasets.gather import find_cases, gather
from pandfog_model.data.manifest import read_manifest
from support import cli

LPS = np.diag([-2.0, -2.0, 6.0, 1])
LAS = np.diag([-2.0, 2.0, 6.0, 1])


@pytest.fixture(scope="module")
def truth(manifest):
    """Hounsfield units, lesions of both kinds and lungs, in axial order."""
    scan = read_manifest(manifest)[0].load()
    lesion = scan.lesion * np.where(np.arange(128) < 64, 1, 2).astype("u1")
    return np.stack([scan.volume.axial(z) for z in range(20)]), lesion, scan.lung


def put(path, axial, affine=LPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(axial.T, affine).to_filename(path)


def gathered(root, out):
    gather(find_cases([root]), out, test_share=0.4, val_share=0, on_case=lambda done: None)
    return read_manifest(out / "manifest.csv")


def assert_is(row, hu, lesion, lung, tolerance_hu=0):
    scan = row.load()
    np.testing.assert_allclose(
        [scan.volume.axial(z) for z in range(len(hu))], hu, atol=tolerance_hu
    )
    np.testing.assert_equal([scan.lesion, scan.lung], [lesion, lung])


@pytest.mark.parametrize(
    "folders",
    [
        ("COVID-19-CT-Seg_20cases", "Infection_Mask", "Lung_Mask"),
        ("ct_scans", "infection_mask", "lung_mask"),
    ],
)
def test_covid_19_ct_seg(truth, tmp_path, folders):
    hu, lesion, lung = truth
    kaggle, grey = (
        folders[0] == "ct_scans",
        np.rint(np.interp(hu, (-1250, 250), (0, 255))).astype("u1"),
    )
    masks = (lesion > 0).astype("u1"), 2 * lung
    for folder, true, windowed in zip(folders, (hu, *masks), (grey, *masks), strict=True):
        renamed, root = kaggle and true is hu, tmp_path / "in" / folder
        put(
            root / ("coronacases_org_001.nii" if renamed else "coronacases_001.nii.gz"),
            true[:, ::-1],
            LAS,
        )
        for case in ("10_85902_1", "10_85902_3"):
            put(
                root
                / (
                    f"radiopaedia_org_covid-19-pneumonia-{case}-dcm.nii"
                    if renamed
                    else f"radiopaedia_{case}.nii.gz"
                ),
                windowed,
                LAS,
            )
    put(tmp_path / "in/Lung_and_Infection_Mask/coronacases_001.nii.gz", lung)
    first, second, third = gathered(tmp_path / "in", tmp_path / "out")
    assert_is(first, hu, 3 * masks[0], lung)
    assert_is(second, hu.clip(max=250), 3 * masks[0], lung, tolerance_hu=4)
    assert (first.site, second.site, second.person) == ("coronacases", "radiopaedia", third.person)


def test_mosmed_through_the_command(truth, tmp_path):
    hu, lesion, _ = truth
    for number in range(254, 260):
        put(tmp_path / f"COVID19_1110/studies/CT-1/study_0{number}.nii.gz", hu)
        if number > 254:
            put(
                tmp_path / f"COVID19_1110/masks/study_0{number}_mask.nii.gz",
                (lesion > 0).astype("u1"),
            )
    cli("manifest", tmp_path / "COVID19_1110", "-o", tmp_path / "out", "--val-share", "0.2")
    rows = read_manifest(tmp_path / "out/manifest.csv")
    assert sorted(row.split for row in rows) == ["test", "train", "train", "train", "val"]
    assert_is(rows[0], hu, 3 * (lesion > 0), None)
    assert (
        "splits may be in use"
        in cli("manifest", tmp_path / "COVID19_1110", "-o", tmp_path / "out", check=False).stderr
    )


def test_medseg(truth, tmp_path):
    hu, lesion, lung = truth
    with_effusion = np.where(hu > 300, 3, lesion).astype("f8")
    for name, volume in (
        ("tr_im", hu),
        ("tr_mask", with_effusion),
        ("rp_im/1", hu),
        ("rp_msk/1", lesion),
        ("rp_lung_msk/1", lung),
    ):
        put(tmp_path / f"in/{name}.nii.gz", volume)
    *slices, volume = gathered(tmp_path / "in", tmp_path / "out")
    assert {(row.site, row.split) for row in slices} == {("sirm", "train")}
    assert_is(slices[9], hu[9:10], lesion[9:10], None)
    assert_is(volume, *truth)
    patients = "".join(f"{z // 4},{z},,\r\n" for z in range(20))
    (tmp_path / "in/Test-Images-Clinical-Details.csv").write_text(
        f"SIRM Case,Slice position in .nii.gz,a,b\r\n{patients},,,\r\nNot used,,,"
    )
    assert sum(row.split == "test" for row in gathered(tmp_path / "in", tmp_path / "split")) == 8


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_kaggles_arrays_whichever_way_they_lie(truth, tmp_path, axes):
    volumes = [
        [part[np.arange(n) * 20 // n, ::2, ::2] for part in truth]
        for n in (45, 39, 418, 39, 66, 42, 42, 45, 93)
    ]
    volumes = [
        [np.roll(part, 4 * (number % 2), axis=1) for part in volume]
        for number, volume in enumerate(volumes)
    ]
    hu, lesion, lung = (
        np.concatenate(parts).transpose(axes) for parts in zip(*volumes, strict=True)
    )
    np.save(tmp_path / "images_radiopedia.npy", hu[..., None].astype("f8"))
    np.save(
        tmp_path / "masks_radiopedia.npy",
        np.eye(4, dtype=bool)[np.select([lesion == 1, lesion == 2, lung > 0], [0, 1, 2], 3)],
    )
    rows = gathered(tmp_path, tmp_path / "out")
    for row, volume in zip(rows, volumes, strict=True):
        assert_is(row, *volume)
    assert len({row.person for row in rows}) == 5


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "Left Lung": 1, "GGO": 2, "lung consolidation": 3},
        {"0": "background", "1": "lung", "2": "ground-glass", "3": "Consolidation"},
    ],
)
def test_nnunet(truth, tmp_path, labels):
    hu, lesion, lung = truth
    put(tmp_path / "Dataset007_Ours/imagesTr/a_01_0000.nii.gz", hu)
    put(tmp_path / "Dataset007_Ours/labelsTr/a_01.nii.gz", lung + lesion)
    (description := tmp_path / "Dataset007_Ours/dataset.json").write_text(
        json.dumps({"labels": labels}), "utf-8-sig"
    )
    (row,) = gathered(tmp_path / "Dataset007_Ours", tmp_path / "out")
    assert (row.site, row.patient, row.split) == ("Dataset007_Ours", "a_01", "train")
    assert_is(row, *truth)
    for name in ("lung tumour", "non-infected lung"):
        description.write_text(json.dumps({"labels": {"background": 0, name: 1}}))
        with pytest.raises(SettingsError, match=f"'{name}' means is unknown"):
            find_cases([tmp_path])


def test_a_folder_of_something_else_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="holds no COVID-19-CT-Seg"):
        find_cases([tmp_path])
