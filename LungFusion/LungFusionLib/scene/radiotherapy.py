"""Loads an RTSTRUCT or an RTDOSE into a node with the core's readers, for a Slicer without SlicerRT."""

from pathlib import Path
from typing import Any

from lungreg import read_dose, read_structures
from lungreg.core.structures.structure import compute_common_grid
from lungreg.core.volume import Volume
from lungreg.io.dicom.datasets import read_dataset

from . import display, outputs, provenance, shapes


def loadFile(path: str, name: str) -> Any:
    """Add and return a volume node in Gy or a segmentation node, with the file's identifiers, facts and roles."""
    header = read_dataset(Path(path))
    with outputs.undoOnError():
        if header.Modality == "RTDOSE":
            dose = Volume.from_image(read_dose(path))
            node, facts = outputs.writeVolume(dose, name), dose.provenance
            display.setMapDisplay("dose", node)
        else:
            structures = read_structures(path)
            node, facts = (
                shapes.writeSegments(structures, name, compute_common_grid(structures)),
                structures[0].provenance,
            )
            node.GetDisplayNode().SetVisibility2DFill(False)
        node.SetAttribute(provenance.INSTANCES, str(header.SOPInstanceUID))
        provenance.storeDicomFacts(node, facts)
        if facts.quality and not facts.quality.ok:
            provenance.storeQuality(node, facts.quality)
    return node
