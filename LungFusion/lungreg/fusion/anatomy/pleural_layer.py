"""Detects a layer behind one lung that the SPECT has and the CT has not, or the reverse: a changed effusion.

A breath shortens both lungs alike from back to front. A layer pushes the back of one lung towards its middle, which
the fit follows, and may leave an even gap without any tracer. An embolus or a cold lobe moves no lung, and its edge
lies at all depths or spares the ventilation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.fusion.search import build_control_grid
from lungreg.models.fit import ModelFit
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name

_DEPTHS_MM = np.arange(-40.0, 76.0, 3.0)  # of a profile, in front of the CT's posterior pleura
_BACK_DEPTH_MM = 25.0  # the back is the pleura within this of its slice's most posterior point
_HEIGHT_RANGE = 0.1, 0.75  # of a lung; its tip and its apex are too thin for a profile
_MIN_PEAK, _EDGE_LEVEL = 0.2, 0.4  # of well-filled lung; and of the profile's peak
_AGREEMENT_MM, _MIN_AGREEING_FRACTION = 5.0, 0.5  # with the most common gap; and of a back's points
_BACK_PERCENTILE, _MIDDLE_HALF_WIDTH_MM = 85, 15.0  # of a lung's y coordinates; and around their median
_TYPICAL_COMPRESSION_MM = 3.0  # in a breath


class PleuralLayer(NamedTuple):
    """How far the back of `lung` has moved forward since the CT, beyond that of the other lung."""

    lung: str
    thickness_mm: float  # negative if the layer has gone
    location_mm: Array  # in the SPECT's space


def _find_back(lung: Volume) -> Array:
    """Return points (n, 3) on the posterior pleura of the occupancy `lung`."""
    mask = lung.array > 0.5
    rows = np.where(mask.any(axis=1), mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1), -np.inf)
    slices = np.flatnonzero(mask.any(axis=(1, 2)))
    heights = (np.arange(len(mask)) - slices[0]) / len(slices)
    is_back = rows > rows.max(axis=1, keepdims=True) - _BACK_DEPTH_MM / lung.grid.spacing[1]
    z, x = np.nonzero(is_back & ((heights > _HEIGHT_RANGE[0]) & (heights < _HEIGHT_RANGE[1]))[:, None])
    y = rows[z, x].astype(int)
    partial = lung.array[z, y, x] + lung.array[z, np.minimum(y + 1, mask.shape[1] - 1), x]
    return lung.grid.to_physical(np.column_stack([x, y - 0.5 + partial, z]))


def measure_pleural_layer(lobes: LungRegions, fit: ModelFit, tracers: Sequence[Tracer]) -> PleuralLayer | None:
    """Compare the backs of the lungs of `lobes`, which `fit` takes to the corrected `tracers`; None for one lung."""
    fractions, backs = lobes.compute_fractions(build_control_grid(lobes).upsample(2)), []
    images = [tracer.get_image(float(fractions.grid.spacing[0])) for tracer in tracers]
    images = [image.with_values(blur(np.nan_to_num(image.array), 0.5)) for image in images]
    posterior = fit.pose[:3, :3] @ fractions.grid.direction[:, 1]
    for lung in LUNGS:
        occupancy = fractions.array[..., [get_lung_name(name) == lung for name in lobes.names]].sum(axis=-1)
        if not ((occupancy > 0.5).any() and len(back := _find_back(fractions.with_values(occupancy)))):
            return None
        back, compression_mm = (
            fit.forward.move(back),
            compute_compression_mm(fit.field, fractions.grid.get_points(occupancy > 0.5)),
        )
        backs.append(
            PleuralLayer(lung, compression_mm + _measure_even_gap_mm(images, back, posterior), back.mean(axis=0))
        )
    unchanged, changed = sorted(backs, key=lambda back: abs(back.thickness_mm - _TYPICAL_COMPRESSION_MM))
    return changed._replace(thickness_mm=changed.thickness_mm - unchanged.thickness_mm)


def compute_compression_mm(field: Volume, points: Array) -> float:
    """Return how far the displacements `field` move the back of a lung towards its middle. `points` (n, 3) fill it."""
    depths, shifts = points[:, 1], sample(field, points)[:, 1]
    distances = np.abs(depths - np.median(depths))
    is_middle = distances <= max(_MIDDLE_HALF_WIDTH_MM, distances.min())
    return float(shifts[is_middle].mean() - shifts[depths >= np.percentile(depths, _BACK_PERCENTILE)].mean())


def _measure_even_gap_mm(images: Sequence[Volume], back: Array, posterior: Array) -> float:
    """Return the distance at which any tracer's uptake begins in front of most points of `back`; 0 if it varies."""
    edges = []
    for image in images:
        values = sample(image, back[:, None] - _DEPTHS_MM[:, None] * posterior)
        peaks = values.max(axis=1, keepdims=True)
        first = (values >= _EDGE_LEVEL * peaks).argmax(axis=1).clip(1)[:, None]
        before, after = (np.take_along_axis(values, index, axis=1) for index in (first - 1, first))
        fraction = ((_EDGE_LEVEL * peaks - before) / (after - before).clip(1e-6)).clip(0, 1)
        depths_mm = np.interp(first - 1 + fraction, np.arange(len(_DEPTHS_MM)), _DEPTHS_MM)
        edges.append(np.where(peaks > _MIN_PEAK, depths_mm, np.nan)[:, 0])
    gaps_mm = np.fmin.reduce(edges)
    agreement = np.abs(gaps_mm[:, None] - gaps_mm) < _AGREEMENT_MM
    agreeing = agreement[agreement.sum(axis=1).argmax()]
    return float(np.median(gaps_mm[agreeing])) if agreeing.mean() >= _MIN_AGREEING_FRACTION else 0.0
