"""Writes the phantom's scans as a scanner and a gamma camera would export them."""

from dataclasses import dataclass, field
from pathlib import Path

from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, NuclearMedicineImageStorage, generate_uid

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import build_dataset
from lungreg.io.dicom.images.ct_export import write_dicom_ct
from lungreg.io.dicom.writing import (
    build_pixel_tags,
    build_plane_tags,
    create_instance,
    format_decimals,
    write_dicom_file,
)


def _build_matrix_tags(grid: Grid) -> dict[str, object]:
    return {"PixelSpacing": format_decimals(grid.spacing[1::-1]), "Columns": grid.size[0], "Rows": grid.size[1]}


@dataclass(frozen=True)
class SimulatedDicomStudy:
    """The simulated patient on a couch: one study, in one frame of reference."""

    date: str
    study_uid: str = field(default_factory=lambda: generate_uid(None))
    frame_of_reference_uid: str = field(default_factory=lambda: generate_uid(None))

    def _create_reference(self, grid: Grid, number: int = 0) -> Series:
        """Two slices without pixels, from which the writers copy the patient, the study and the frame."""
        headers = []
        for index in range(2):
            header = build_dataset(
                **build_plane_tags(grid.crop((slice(index, index + 1), slice(None), slice(None)))),
                **_build_matrix_tags(grid),
                SOPClassUID=CTImageStorage,
                Modality="CT",
                PatientName="Simulated^Thorax",
                PatientID="SIMULATED",
                PatientPosition="HFS",
                KVP=120,
                StudyDate=self.date,
                StudyInstanceUID=self.study_uid,
                FrameOfReferenceUID=self.frame_of_reference_uid,
                SeriesNumber=number,
            )
            header.filename, header.file_meta = "the phantom", FileMetaDataset()
            headers.append(header)
        return Series("the phantom", 1, headers, None)

    def write_ct(self, ct: Volume, description: str, directory: Path, number: int = 0) -> Series:
        """As one file for each slice. `number` is that of the reference series."""
        return write_dicom_ct(ct, directory, reference=self._create_reference(ct.grid, number), description=description)

    def write_spect(self, counts: Volume, description: str, path: Path) -> None:
        """As one reconstructed volume (PS3.3 C.8.4), without any correction."""
        grid = counts.grid
        dataset = create_instance(NuclearMedicineImageStorage, "NM", description, self._create_reference(grid))
        dataset.update(
            build_dataset(
                **_build_matrix_tags(grid),
                ImageType=["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
                CorrectedImage=["UNIF", "COR"],
                NumberOfFrames=grid.size[2],
                NumberOfSlices=grid.size[2],
                FrameIncrementPointer=Tag("SliceVector"),
                SliceVector=list(range(1, grid.size[2] + 1)),
                SliceThickness=format_decimals(grid.spacing[2]),
                SpacingBetweenSlices=format_decimals(grid.spacing[2]),
                NumberOfDetectors=1,
                DetectorInformationSequence=[build_dataset(**build_plane_tags(grid))],
                **build_pixel_tags(signed=False),
            )
        )
        dataset.add_new("PixelData", "OW", counts.array.astype("<u2").tobytes())
        write_dicom_file(dataset, path, overwrite=False)
