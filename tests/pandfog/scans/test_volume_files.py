import gzip
import io
import shutil
import tarfile
import zipfile

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813

import pandfog
from builders.scans import voxels_of
from builders.web_gateway import WebGateway, measured, statuses
from pandfog.errors import DamagedScanError, ScanTooLargeError, UnsuitableScanError
from pandfog.scans.archives import is_tar
from pandfog.scans.members import fingerprint
from peers import ended
from support import has_masks_of

VOXELS = np.random.default_rng(0).integers(-1000, 400, (5, 6, 7), dtype="i2")
TURNED = (0, -0.8, 0.6, 1, 0, 0, 0, 0.6, 0.8)


def written(path, compress=False):
    image = sitk.GetImageFromArray(VOXELS)
    image.SetSpacing((0.7, 0.9, 2.5)), image.SetOrigin((10, -20, 30)), image.SetDirection(TURNED)
    sitk.WriteImage(image, path, compress)
    return path


def edited(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    return path


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd", "hdr"])
def test_each_format_reads_as_the_same_nifti_does(tmp_path, suffix, compress):
    voxels, affine = voxels_of(written(tmp_path / f"é scan.{suffix}", compress))
    np.testing.assert_array_equal(voxels, VOXELS.T)
    np.testing.assert_allclose(affine, nib.load(written(tmp_path / "a.nii")).affine, atol=1e-5)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_a_header_finds_its_data_in_a_folder_and_in_an_archive(tmp_path, kind):
    (tmp_path / "in/deep").mkdir(parents=True)
    written(tmp_path / "in/deep/scan.mhd", compress=True)
    archive = shutil.make_archive(tmp_path / "all", kind, tmp_path / "in")
    for path in (archive, tmp_path / "in", tmp_path / "in/deep/scan.zraw"):
        np.testing.assert_array_equal(voxels_of(path)[0], VOXELS.T)


@pytest.mark.parametrize("name", ["gone.raw", "../scan.raw", "ABSOLUTE", "link.raw"])
def test_a_data_file_that_is_missing_or_elsewhere_is_refused(tmp_path, name):
    (tmp_path / "in").mkdir()
    header = written(tmp_path / "in/scan.mhd")
    outside = (tmp_path / "in/scan.raw").rename(tmp_path / "scan.raw")
    (tmp_path / "in/link.raw").symlink_to(outside)
    edited(header, b"scan.raw", name.replace("ABSOLUTE", str(outside)).encode())
    with zipfile.ZipFile(tmp_path / "scan.zip", "w") as archive:
        archive.write(header, header.name)
    for path in (header, tmp_path / "scan.zip"):
        with pytest.raises(DamagedScanError, match="missing, or lies outside"):
            pandfog.read_scan(path)


def test_a_changed_data_file_changes_the_fingerprint(tmp_path):
    before = fingerprint(header := written(tmp_path / "scan.mhd"))
    (tmp_path / "scan.raw").write_bytes(bytes(VOXELS.nbytes))
    assert fingerprint(header) != before


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix, compress):
    content = (path := written(tmp_path / f"scan.{suffix}", compress)).read_bytes()
    for size in range(0, len(content) - 4, 13):
        path.write_bytes(content[:size])
        with pytest.raises((DamagedScanError, UnsuitableScanError)):
            pandfog.read_scan(path)


def test_no_orientation_is_guessed(tmp_path):
    nib.save(nib.AnalyzeImage(VOXELS, np.eye(4)), tmp_path / "old.hdr")
    paths = (
        tmp_path / "old.hdr",
        edited(written(tmp_path / "a.mha"), b"TransformMatrix", b"Comment"),
        edited(written(tmp_path / "a.nrrd"), b"left-posterior-superior", b"scanner-xyz"),
    )
    for path in paths:
        with pytest.raises(UnsuitableScanError, match="how the patient lies"):
            pandfog.read_scan(path)


def test_a_header_past_the_limits_is_refused_before_its_voxels_are_read(tmp_path):
    with pytest.raises(ScanTooLargeError):
        pandfog.read_scan(edited(written(tmp_path / "a.mha"), b"= 7 6 5", b"= 9000 9000 9000"))


def test_a_tar_that_unpacks_too_far_or_is_cut_between_files_is_refused(phantom_series, tmp_path):
    entry = tarfile.TarInfo("big")
    entry.size = 2**30
    (tmp_path / "bomb.tgz").write_bytes(gzip.compress(entry.tobuf() + bytes(2**20)))
    with pytest.raises(ScanTooLargeError):
        pandfog.read_scan(tmp_path / "bomb.tgz")
    entry.type, entry.size = tarfile.GNUTYPE_LONGNAME, 2**20
    named = entry.tobuf() + bytes(entry.size) + tarfile.TarInfo("a").tobuf() + bytes(1024)
    (tmp_path / "long name.tgz").write_bytes(gzip.compress(named))
    assert not is_tar(tmp_path / "long name.tgz")
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.add(phantom_series, "series")
    last = tarfile.open(fileobj=io.BytesIO(content.getvalue())).getmembers()[-1].offset  # noqa: SIM115
    (tmp_path / "cut.tar").write_bytes(content.getvalue()[:last])
    with pytest.raises(DamagedScanError, match="cut short"):
        pandfog.read_scan(tmp_path / "cut.tar")


@pytest.mark.slow
def test_a_real_chest_gives_the_same_figures_in_every_format(chest, chest_result, tmp_path):
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(chest))
    image, paths = reader.Execute(), [shutil.make_archive(tmp_path / "scan", "tar", chest)]
    for suffix in ("nii", "nrrd", "mha"):
        sitk.WriteImage(image, path := tmp_path / f"scan.{suffix}")
        paths.append(path)
    for path in paths:
        (result := pandfog.segment(path)).save(tmp_path / "out")
        for side, figures in result.report.lungs:
            expected = getattr(chest_result.report.lungs, side)
            assert figures.volume_ml == pytest.approx(expected.volume_ml, abs=0.05)
            assert figures.involved_percent == expected.involved_percent
        mask = sitk.ReadImage(tmp_path / "out/lungs.nii.gz")
        assert mask.IsSameImageGeometryAs(image, 1e-3, 1e-5)
        assert np.median(sitk.GetArrayFromImage(image)[sitk.GetArrayFromImage(mask) > 0]) < -700


@pytest.mark.slow
def test_a_gateway_takes_them_by_upload_and_from_its_folder(
    phantom_nifti, phantom_series, phantom_result, tmp_path
):
    (inbox := tmp_path / "inbox").mkdir()
    for path in (inbox / "scan.mhd", tmp_path / "scan.nrrd"):
        sitk.WriteImage(sitk.ReadImage(phantom_nifti), path)
    shutil.make_archive(tmp_path / "scan", "gztar", phantom_series)
    with WebGateway(tmp_path, watch="inbox") as gateway:
        client = gateway.program("p", "read", "submit")
        for name in ("scan.nrrd", "scan.tar.gz"):
            measured(client, (tmp_path / name).read_bytes())
        pair = [("files", (path.name, path.read_bytes())) for path in inbox.glob("scan.*")]
        statuses(client, client.post("/jobs", files=pair).raise_for_status().json()["job"])
        jobs = ended(gateway.data, 4)
    assert [has_masks_of(gateway.data.result(job.id), phantom_result) for job in jobs] == [True] * 4
