"""Writes the cases as the CT series of a test patient, who has none of the real patient's identifiers."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from types import SimpleNamespace

from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, generate_uid

from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import Series, select_series
from lungreg.io.dicom.datasets import build_dataset, get_optional
from lungreg.io.dicom.images.ct_export import write_dicom_ct
from lungreg.io.dicom.registration_export import write_dicom_registration, write_rigid_registration
from lungreg.io.dicom.writing import build_matrix_tags, build_plane_tags

from .deformations import deform_ct
from .result import Case


class CaseWriter:
    """Writes the series of one study, and then the true registrations that refer to them."""

    def __init__(self, ct: Volume, original_frame: str, cases: Sequence[Case]) -> None:
        self._ct, self._original_frame, self._cases = ct, original_frame, cases
        self._series: dict[str, Series] = {}

    def _write_series(self, name: str, image: Volume, frame: str, study_uid: str, directory: Path) -> None:
        path, grid, headers = self._ct.provenance.path, image.grid, []
        source = select_series(path, ("image",)).header if path else build_dataset()
        for index in range(2):  # a reference without pixels, from which the writer copies the patient and the frame
            header = build_dataset(
                **build_plane_tags(grid.crop((slice(index, index + 1), slice(None), slice(None)))),
                **build_matrix_tags(grid),
                SOPClassUID=CTImageStorage,
                Modality="CT",
                PatientName="Commissioning^LungFusion",
                PatientID=f"LUNGFUSION-{self._original_frame[-8:]}",
                PatientPosition=get_optional(source, "PatientPosition", "HFS"),
                KVP=get_optional(source, "KVP"),
                StudyDate=date.today().strftime("%Y%m%d"),
                StudyTime="000000",
                StudyID="TG-132",
                StudyInstanceUID=study_uid,
                FrameOfReferenceUID=frame,
                SeriesNumber=len(self._series),
            )
            header.filename, header.file_meta = name, FileMetaDataset()
            headers.append(header)
        reference, description = Series(name, 1, headers, None), f"Commissioning: {name}"
        self._series[name] = write_dicom_ct(image, directory / name, reference=reference, description=description)

    def write_images(self, directory: Path) -> None:
        """One subdirectory for the original and one for each case, whose images are computed one at a time."""
        study_uid = generate_uid(None)
        self._series.clear()
        self._write_series("original", self._ct.with_values(self._ct.array), self._original_frame, study_uid, directory)
        for case in self._cases:
            self._write_series(case.name, deform_ct(self._ct, case), case.frame, study_uid, directory)

    def write_truths(self, directory: Path) -> None:
        """One DICOM registration for each case. `write_images` must have run."""
        for case in self._cases:
            path, fixed, moving = directory / f"{case.name}.dcm", self._series[case.name], self._series["original"]
            if case.is_rigid:
                write_rigid_registration(case.mapping.linear, path, fixed=fixed, moving=moving)
            else:
                truth = SimpleNamespace(mapping=case.mapping, fixed_grid=case.grid, moving_grid=self._ct.grid)
                write_dicom_registration(truth, path, fixed=fixed, moving=moving)
