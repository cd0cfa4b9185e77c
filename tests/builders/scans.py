"""Writes voxels as scanners would export them, for benchmarks and tests."""

from pathlib import Path

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import pixel_array

import pandfog
from pandfog.scans.codecs import plugin_for

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
COVID_CHEST = SHARED_DATA / "dicom" / "covid-chest"
EVALUATION_MODEL = Path(__file__).resolve().parents[2] / "benchmarks" / "twin.zip"
GUIDED_MODEL = EVALUATION_MODEL.with_name("guided.zip")
"""The shipped model's recipe, trained without the `test` patients."""
ENCODERS = {
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(
        a.view("u2"), lossless=True, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda a: imagecodecs.jpegls_encode(a.view("u2")),
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(
        a, codecformat="J2K", reversible=True
    ),
    uid.HTJ2KLossless: lambda a: imagecodecs.htj2k_encode(a, reversible=True),
}
SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS)


def voxels_of(path):
    """A scan's Hounsfield units, indexed as in nibabel, and their affine."""
    volume = pandfog.read_scan(path)
    return np.stack([volume.plane(k) for k in range(volume.geometry.shape[0])]).T, np.array(
        volume.geometry.affine
    )


def write_nifti(path, voxels, affine, descrip=""):
    image = nib.Nifti1Image(voxels, affine)
    image.header["descrip"] = descrip
    image.to_filename(path)
    return path


def datasets(
    voxels,
    affine,
    *,
    syntax=uid.ExplicitVRLittleEndian,
    rescale=lambda k: (1, -1024),
    signed=True,
    **tags,
):
    """One classic CT image for each plane. `rescale` gives a plane's slope and intercept."""
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    common = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "SpecificCharacterSet": "ISO_IR 192",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": "Phantom^Chest",
        "PatientID": "P1",
        "PatientBirthDate": "19600101",
        "PatientSex": "O",
        "StudyDate": "20200301",
        "StudyID": "1",
        "StudyInstanceUID": "2.25.1",
        "FrameOfReferenceUID": "2.25.2",
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "ImageOrientationPatient": np.round(
            [*lps[:3, 0] / spacing[0], *lps[:3, 1] / spacing[1]], 7
        ).tolist(),
        "PixelSpacing": np.round(spacing[1::-1], 6).tolist(),
        "SliceThickness": round(spacing[2], 4),
        "Columns": voxels.shape[0],
        "Rows": voxels.shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(signed),
    } | tags
    for k in range(voxels.shape[2]):
        image = Dataset()
        image.update({key: value for key, value in common.items() if value is not None})
        image.SOPInstanceUID, image.InstanceNumber = uid.generate_uid(), k + 1
        image.ImagePositionPatient = np.round(lps[:3] @ (0, 0, k, 1), 5).tolist()
        image.RescaleSlope, image.RescaleIntercept = slope, intercept = rescale(k)
        stored = np.rint((voxels[:, :, k].T - float(intercept)) / slope).astype(
            "i2" if signed else "u2", order="C"
        )
        _set_pixels(image, [stored], syntax)
        yield image


def enhanced(images, syntax=uid.ExplicitVRLittleEndian):
    """Uncompressed classic images as one enhanced multi-frame object."""

    def group(image, **macros):
        item = Dataset()
        for macro, keywords in macros.items():
            setattr(
                item, macro, [Dataset({image[keyword].tag: image[keyword] for keyword in keywords})]
            )
        return item

    own = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    moved = {keyword for keywords in (own | shared).values() for keyword in keywords}
    whole = Dataset()
    whole.update({e.keyword: e.value for e in images[0] if e.keyword not in (*moved, "PixelData")})
    whole.SOPClassUID, whole.NumberOfFrames = uid.EnhancedCTImageStorage, len(images)
    whole.SharedFunctionalGroupsSequence = [group(images[0], **shared)]
    whole.PerFrameFunctionalGroupsSequence = [group(image, **own) for image in images]
    _set_pixels(whole, [image.pixel_array for image in images], syntax)
    return whole


def save(folder, images, name=lambda k: f"{k:04}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    for k, image in enumerate(images):
        image.save_as(folder / name(k), enforce_file_format=True)
    return folder


def write_series(folder, voxels, affine, **options):
    return save(folder, datasets(voxels, affine, **options))


def _set_pixels(image, planes, syntax):
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = syntax
    if syntax in ENCODERS:
        image.add_new(
            "PixelData", "OB", encapsulate([bytes(ENCODERS[syntax](plane)) for plane in planes])
        )
        image["PixelData"].is_undefined_length = True
    elif syntax == uid.RLELossless:
        image.compress(syntax, np.stack(planes).squeeze(), generate_instance_uid=False)
    else:
        pixels = np.stack(planes)
        image.add_new(
            "PixelData", "OW", (pixels if syntax.is_little_endian else pixels.byteswap()).tobytes()
        )


def restack(folder, places, step_mm, syntax=uid.JPEGLosslessSV1, source=COVID_CHEST):
    """A series with a real one's whole headers, whose slices lie at `places` in it, counted in its
    slices.

    A slice between two is their blend. Where `places` asks for the same one again, its coded pixels
    are used again.
    """
    images = sorted(
        map(pydicom.dcmread, source.iterdir()), key=lambda image: image.ImagePositionPatient[2]
    )
    planes = [
        pixel_array(image, decoding_plugin=plugin_for(image.file_meta.TransferSyntaxUID))
        for image in images
    ]
    image, (x, y, z), coded = images[0], images[0].ImagePositionPatient, {}
    image.StudyInstanceUID, image.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()

    def slices():
        for number, place in enumerate(places):
            if place not in coded:
                below, above = planes[int(place)], planes[int(np.ceil(place))]
                blend = np.rint(below + (place % 1) * (above.astype("f4") - below)).astype(
                    below.dtype
                )
                _set_pixels(image, [blend], syntax)
                coded[place] = image["PixelData"]
            image["PixelData"], image.file_meta = coded[place], FileMetaDataset()
            image.file_meta.TransferSyntaxUID = syntax
            image.SOPInstanceUID, image.InstanceNumber = uid.generate_uid(), number + 1
            image.ImagePositionPatient = [x, y, round(z + number * step_mm, 3)]
            yield image

    return save(folder, slices())


def thin_chest(folder):
    """covid-chest, which has every second slice of its series, with the others put back as blends:
    247 at 1.25 mm.
    """
    return restack(folder, np.arange(247) / 2, 1.25)
