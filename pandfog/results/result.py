"""A measured scan."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pandfog.image.arrays import Bytes
from pandfog.image.labels import LESION_OF, SIDE_OF
from pandfog.image.masks import Masks
from pandfog.image.source import Source
from pandfog.inference.preprocessing import Preprocessing
from pandfog.process.cores import thread_pool
from pandfog.results import folder as files
from pandfog.results import pictures
from pandfog.results.nifti import write_mask
from pandfog.results.report import Report


@dataclass(frozen=True)
class Result:
    """The figures are in `report`. `lungs` and `lesions` are indexed as nibabel indexes the saved masks."""

    report: Report
    _masks: Masks = field(repr=False)
    _images: Bytes = field(repr=False)
    _settings: Preprocessing = field(repr=False)

    @cached_property
    def lungs(self) -> Bytes:
        """1 right lung, 2 left lung, lesions included."""
        return self._whole(SIDE_OF)

    @cached_property
    def lesions(self) -> Bytes:
        """1 ground glass, 2 consolidation."""
        return self._whole(LESION_OF)

    @property
    def affine(self) -> NDArray[np.float64]:
        """Takes the masks' indices to RAS millimetres."""
        return np.array(self._masks.volume.geometry.affine)

    def save(
        self,
        folder: str | PathLike[str],
        *,
        deidentify: bool = False,
        replaces: Sequence[Path] = (),
    ) -> None:
        """Write the result folder, whole or not at all. The scan's files must still be in place.

        `deidentify` leaves out all that names the patient. `replaces` are the `sr.dcm` files that this supersedes.
        Raises `OccupiedError` if a file that PANDFOG did not write, or that was edited, would be overwritten.
        """
        report, source = self.report, self._masks.volume.source
        if deidentify:
            report, source, replaces = report.deidentified(), source.deidentified(), ()
        with files.staging(Path(folder)) as stage, thread_pool() as pool:
            masks = [
                pool.submit(write_mask, stage / name, self._masks, values)
                for name, values in ((files.LUNGS, SIDE_OF), (files.LESIONS, LESION_OF))
            ]
            drawn = pool.submit(self._write_page, stage, report)
            if source.references:
                self._write_dicom(stage, report, source, drawn, replaces)
            (stage / files.REPORT).write_text(
                report.model_dump_json(indent=2) + "\n", encoding="utf-8"
            )
            for written in masks:
                written.result()
            drawn.result()

    def _write_page(self, stage: Path, report: Report) -> list[pictures.Picture]:
        from pandfog.results.html import render

        key_slices = pictures.key_slices(self._masks, self._settings)
        coronal = pictures.coronal(self._masks, self._images)
        page = render("report.html", report=report, key_slices=key_slices, coronal=coronal)
        (stage / files.PAGE).write_text(page, encoding="utf-8")
        return key_slices

    def _write_dicom(
        self,
        stage: Path,
        report: Report,
        source: Source,
        drawn: Future[list[pictures.Picture]],
        replaces: Sequence[Path],
    ) -> None:
        from pandfog.results.dicom import measurements as dicom_sr
        from pandfog.results.dicom import segmentation as dicom_seg
        from pandfog.results.dicom import study as dicom_study
        from pandfog.results.dicom import summary as dicom_summary

        study = dicom_study.Study(source.identity)
        segmentation = dicom_seg.write_segmentation(
            stage / files.SEGMENTATION, self._masks, source, report, study
        )
        dicom_sr.write_measurements(
            stage / files.MEASUREMENTS, report, segmentation, study, replaces
        )
        dicom_summary.write_summary(
            stage / files.SUMMARY, report, drawn.result(), study, source.lossy
        )

    def _whole(self, values: Sequence[int]) -> Bytes:
        planes, *plane_shape = self._masks.volume.geometry.shape
        return np.fromiter(self._masks.planes(values), (np.uint8, tuple(plane_shape)), planes).T


def load_writers() -> None:
    """Load what saving will need. Done while the network runs, it leaves no core idle."""
    from pandfog.results import html
    from pandfog.results.dicom import measurements as dicom_sr  # noqa: F401
    from pandfog.results.dicom import study as dicom_study
    from pandfog.results.dicom import summary as dicom_summary  # noqa: F401

    html.template("report.html")
    dicom_study.release()
