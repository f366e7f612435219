"""The known deformations of a CT, and the deformed images.

They depend on the CT's voxels alone, so that scoring can compute them again. Their frames of reference
are a hash of the CT and of the deformation, so a registration of other cases is never scored against them.
"""

import hashlib
import uuid

import numpy as np
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_jacobians
from lungreg.numerics.intensities import AIR_HU
from lungreg.numerics.mapping import Mapping, build_field_grid

from .result import Case

# The amplitudes are our choice: a large set-up error, a deep tidal breath, and a large baseline shift.
_SHIFT_MM, _ANGLES_DEGREES = (10.3, -5.4, 14.6), (3.0, -4.0, 5.0)
_DIAPHRAGM_MM, _CHEST_WALL_MM = 20.0, 5.0
_LOCAL_SHIFT_MM, _LOCAL_SIGMA_MM = (5.0, 6.0, 6.2), 25.0  # 10 mm
_FIELD_SPACING_MM = 6.0  # the truth is the trilinear interpolation of these nodes
_NOISE_HU = 10.0  # so that the two images of a case do not share all their noise
_AERATED_HU, _SOLID_HU = -500.0, -200.0  # density follows volume below the first, and is constant above the second


def create_cases(ct: Volume, patient: Volume, lungs: Volume) -> tuple[str, tuple[Case, ...]]:
    """Return the original's Frame of Reference UID, and the cases.

    `ct` is axis-aligned and in HU. `patient` and `lungs` are non-empty masks.
    """
    nodes = build_field_grid(ct.grid, _FIELD_SPACING_MM)
    points, lung_points = nodes.get_points(), lungs.grid.get_points(lungs.array)
    # Rounded, so that a small change in the segmentation seldom changes the cases.
    low, centre, high = np.round(np.percentile(lung_points, (2, 50, 98), axis=0) / 5) * 5
    rotation = Rotation.from_euler("xyz", _ANGLES_DEGREES, degrees=True).as_matrix()
    pose = build_affine(rotation, centre - rotation @ centre - np.divide(_SHIFT_MM, 2))
    mappings = {
        "translation": Mapping(after=build_affine(np.eye(3), _SHIFT_MM)),
        "rotation": Mapping(after=pose),
        "breath": Mapping(Volume(_compute_breath(points, low, high).astype(np.float32), nodes)),
        "local": Mapping(Volume(_compute_local_shifts(points, low, high).astype(np.float32), nodes)),
    }
    digest = hashlib.sha256(np.ascontiguousarray(ct.array[::2, ::4, ::4]).round().astype("<i2").tobytes())
    digest.update(np.rint(10 * np.r_[ct.grid.corners.ravel(), low, centre, high]).astype("<i4").tobytes())
    cases, patient_points = [], patient.grid.get_points(patient.array)
    for name, mapping in mappings.items():
        moved = mapping.move(patient_points)
        distances_mm = np.linalg.norm(moved - patient_points, axis=1)
        frame = _create_uid(f"{digest.hexdigest()} {name}")
        grid = _crop_to_known_slices(ct.grid, patient_points, moved)
        cases.append(Case(name, mapping, grid, frame, float(distances_mm.mean()), float(distances_mm.max())))
    return _create_uid(digest.hexdigest()), tuple(cases)


def _create_uid(text: str) -> str:
    """A UID derived from a name-based UUID (PS3.5 B.2). Raise the version in it whenever a deformation changes."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'LungFusion commissioning 1 {text}').int}"


def _compute_breath(points: Array, low: Array, high: Array) -> Array:
    """An inhalation, which needs no tissue from beyond the scan. `low` and `high` (3,) enclose the lungs."""
    x, y, z = np.moveaxis((points - (low + high) / 2) / np.maximum((high - low) / 2, 4 * _DIAPHRAGM_MM), -1, 0)
    depth = np.clip((1 - z) / 2, 0, 1)
    descent = depth**2 * (3 - 2 * depth) * np.exp(-0.35 * (x**2 + (y - 0.3) ** 2))
    expansion = -0.5 * np.tanh(x), (1 - np.tanh(1.5 * y)) / 2
    return np.stack([*(_CHEST_WALL_MM * each for each in expansion), _DIAPHRAGM_MM * descent], axis=-1)


def _compute_local_shifts(points: Array, low: Array, high: Array) -> Array:
    """Gaussian displacements in opposite directions: at a lower position on the right, and an upper one on the left."""
    vectors = np.zeros(points.shape)
    for sign, position in ((1, (0.2, 0.6, 0.35)), (-1, (0.8, 0.5, 0.65))):
        squares = ((points - low - position * (high - low)) ** 2).sum(axis=-1, keepdims=True)
        vectors += sign * np.exp(-squares / (2 * _LOCAL_SIGMA_MM**2)) * _LOCAL_SHIFT_MM
    return vectors


def _crop_to_known_slices(grid: Grid, points: Array, moved: Array) -> Grid:
    """`grid` without the end slices in which any of the patient's `points` comes from beyond the scan."""
    slices, sources = grid.index(points)[:, 2], grid.index(moved)[:, 2]
    start = np.ceil((slices - sources)[sources < -0.5].max(initial=0) - 0.5)
    trimmed_count = np.ceil((sources - slices)[sources > grid.size[2] - 0.5].max(initial=0) - 0.5)
    return grid.crop((slice(int(start), grid.size[2] - int(trimmed_count)), slice(None), slice(None)))


def deform_ct(ct: Volume, case: Case) -> Volume:
    """The image of `case` in HU, in which lung keeps its mass, with seeded noise."""
    values = np.nan_to_num(case.mapping.resample(ct, case.grid).array, copy=False, nan=AIR_HU)
    if field := case.mapping.field:
        jacobians = Mapping().resample(field.with_values(compute_jacobians(field)[1]), case.grid)
        for plane, jacobian in zip(values, jacobians.array, strict=True):
            aeration = ((_SOLID_HU - plane) / (_SOLID_HU - _AERATED_HU)).clip(0, 1)
            plane += aeration * (plane - AIR_HU).clip(0) * (jacobian - 1)
    random = np.random.default_rng(list(case.name.encode()))
    for plane in values:
        plane += _NOISE_HU * random.standard_normal(plane.shape, np.float32)
    return Volume(values, case.grid)
