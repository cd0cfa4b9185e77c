import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from pandfog.errors import PandfogError, ScanError
from pandfog.xray.radiograph import read_radiograph
from support import shared

GREY = np.rint(np.add.outer(np.linspace(0, 150, 96), 100 * np.sin(np.linspace(0, 3, 80)))).astype(
    "u1"
)


def as_dicom(path, pixels, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, photometric, 12)
    dataset.update(
        {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"} | tags
    )
    dataset.save_as(path, enforce_file_format=True)


def turned(path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, "JPEG", quality=98, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: as_dicom(path, GREY.astype("u2") * 16),
        lambda path: as_dicom(path, 4095 - GREY.astype("u2") * 16, "MONOCHROME1"),
        lambda path: as_dicom(
            path, 4095 - GREY.astype("u2") * 8, RescaleSlope=-1, RescaleIntercept=4095
        ),
        lambda path: as_dicom(
            path, GREY.astype("u2") * 8, WindowCenter=[1024, 5], WindowWidth=[2048, 9]
        ),
        lambda path: Image.fromarray(GREY.astype("u2") * 257).save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("RGBA").save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("LA").save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("P").save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("CMYK").save(path, "JPEG", quality=98),
        turned,
    ],
)
def test_every_way_to_save_a_picture_reads_alike(save, tmp_path):
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    save(tmp_path / "other")
    plain, other = (read_radiograph(tmp_path / name, 32) for name in ("plain.png", "other"))
    np.testing.assert_allclose(other.grey.astype(int), plain.grey, atol=2)
    assert not other.warnings


def test_a_real_monochrome1_leg_has_bright_bone_and_a_warning():
    leg = read_radiograph(shared("formats/pydicom/RG3_J2KI.dcm"), 64)
    assert leg.grey[16, 32] > 3 * leg.grey[16, 22].item()  # the shin, and the air beside it
    assert "EXTREMITY" in leg.warnings[0]


def test_a_ct_is_refused_in_every_form(phantom_series, phantom_nifti):
    for path in (phantom_series, next(phantom_series.iterdir()), phantom_nifti):
        with pytest.raises(ScanError, match=r"not a radiograph.*`pandfog segment` measures a CT"):
            read_radiograph(path, 32)


def test_blank_and_huge_pictures_are_refused(tmp_path):
    for size, cause in (((40, 40), "is blank"), ((9000, 9000), "has over")):
        Image.new("1", size).save(tmp_path / "x.png")
        with pytest.raises(ScanError, match=cause):
            read_radiograph(tmp_path / "x.png", 32)


@settings(max_examples=30)
@given(kind=st.sampled_from(["PNG", "JPEG", "DICOM"]), share=st.floats(0, 0.9))
def test_a_file_cut_short_is_refused(tmp_path, kind, share):
    path = tmp_path / "cut"
    as_dicom(path, GREY.astype("u2")) if kind == "DICOM" else Image.fromarray(GREY).save(path, kind)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(PandfogError):
        read_radiograph(path, 32)
