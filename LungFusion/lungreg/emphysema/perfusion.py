"""Each lobe's share of the perfusion, from a fusion or from an image that is aligned with the CT."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.quality import Finding, create_warning
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.io.inputs import is_path, load_image
from lungreg.io.records import RUN_RECORD_NAME, read_record
from lungreg.io.sheets import parse_numeric_cell, read_sheet
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.numerics.interpolation import sample

_POINT_COUNT = 50_000  # in each lobe
_VOLUME_TOLERANCE = 0.02  # between a fusion's lobes and these, if they are the same
# Of an image's counts, the fraction in the lobes. A SPECT has 0.75 to 0.9 even where it is aligned.
_MIN_LUNG_FRACTION, _FUSED_LUNG_FRACTION = 0.5, 0.9
_REMEDY = "run fuse on this CT, and give its result as function"


@dataclass(frozen=True, eq=False)
class Perfusion:
    """An image in the CT's space and, if a fusion made it, that fusion's (volume in mL, percentage) by lobe."""

    image: Volume
    fused_rows: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)


def load_perfusion(source: Any) -> Perfusion:
    """Read the argument `function`. A `Fusion` is known by its attributes, since its package imports this one."""
    rows: dict[str, tuple[float | None, float | None]] = {}
    if hasattr(source, "counts_on_ct"):
        rows = {name: (row.volume_ml, row.perfusion_percent) for name, row in source.table.rows.items()}
        source = source.counts_on_ct.get("perfusion")
    elif is_path(source) and (record := read_record(Path(source) / RUN_RECORD_NAME)):
        directory = Path(source)
        source = directory / "perfusion_on_ct.nrrd" if "perfusion_on_ct.nrrd" in record["files"] else None
        if source and (directory / "table.csv").is_file():
            rows = _read_fusion_table(directory / "table.csv")
    if source is None:
        raise InputError("The result given as function has no perfusion; give a fusion with one, which has not failed.")
    image = as_scan(load_image(source), "The perfusion image")
    if estimate_hu_offset(image) is not None and np.nanmin(image.array) < -500:
        raise InputError("The image given as function is a CT; give a perfusion image, or the result of fuse.")
    return Perfusion(image, rows)


def _read_fusion_table(path: Path) -> dict[str, tuple[float | None, float | None]]:
    header, *rows = [cells for _, cells in read_sheet(path)[0]] or [[]]
    records = [dict(zip(header, cells, strict=False)) for cells in rows]
    return {
        each.get("Region", ""): (
            parse_numeric_cell(each.get("Volume (mL)", "")),
            parse_numeric_cell(each.get("Q (%)", "")),
        )
        for each in records
    }


def measure_perfusion(perfusion: Perfusion, lobes: Sequence[Structure], ct: Volume) -> tuple[Array, list[Finding]]:
    """Return each lobe's percentage: the fusion's own if it had the same lobes, else the image's sum in the lobe."""
    fused = np.array([perfusion.fused_rows.get(lobe.name, (None, None)) for lobe in lobes], float)
    volumes_ml = np.array([lobe.volume_ml for lobe in lobes])
    if np.isfinite(fused).all() and np.allclose(fused[:, 0], volumes_ml, rtol=_VOLUME_TOLERANCE):
        return fused[:, 1], []
    image = perfusion.image.with_values(np.nan_to_num(perfusion.image.array.astype(np.float32), posinf=0, neginf=0))
    points = [subsample_mask_points(lobe.mask, _POINT_COUNT) for lobe in lobes]
    means = np.array([np.mean(sample(image, each) * image.grid.contains(each)) for each in points])
    counts = means.clip(0) * 1000 * volumes_ml / image.grid.voxel_mm3
    fraction = counts.sum() / (image.array.sum(dtype=float, where=image.array > 0) or 1)
    is_on_ct_grid = image.grid.matches(ct.grid)  # as an iodine map is, whose signal is mostly outside the lungs
    if fraction < (1e-3 if is_on_ct_grid else _MIN_LUNG_FRACTION):
        raise InputError(f"Only {fraction:.0%} of the perfusion image's counts lie in the lobes; {_REMEDY}.")
    findings = []
    if fraction < _FUSED_LUNG_FRACTION and not is_on_ct_grid:
        template = "The perfusion is counted as it lies, with {fraction:.0%} in the lobes and no correction; "
        findings.append(create_warning("perfusion_not_fused", f"{template}{_REMEDY}.", fraction=fraction))
    for lobe, each in zip(lobes, points, strict=True):
        if (outside := 1 - image.grid.contains(each).mean()) > _VOLUME_TOLERANCE:
            template = "{fraction:.0%} of {lobe} lies outside the perfusion image, so its share is too low."
            findings.append(
                create_warning("perfusion_truncated", template, each.mean(0), fraction=outside, lobe=lobe.name)
            )
    return 100 * counts / counts.sum(), findings
