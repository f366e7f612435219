"""The stages of `align_shapes`."""

from lungreg.core.consistency import get_inherited_quality
from lungreg.core.progress import Progress
from lungreg.core.structures.structure import Structure
from lungreg.io.inputs import load_mask, load_shape_parts
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.kinds import ShapeInput

from .best_pose import find_best_pose
from .quality import assess_shape_alignment
from .report import build_alignment_report
from .result import ShapeAlignment
from .shape import Shape


def run_shape_alignment(target: ShapeInput, source: ShapeInput, rigid: bool, progress: Progress) -> ShapeAlignment:
    """Load both shapes, find the best pose and assess it. `align_shapes` documents the parameters."""
    progress(0, "Aligning")
    source_parts = load_shape_parts(source)
    target_mask, source_mask = load_mask(target, "The target shape"), load_mask(source_parts, "The source shape")
    cropped_masks = Structure.from_mask("", target_mask).mask, Structure.from_mask("", source_mask).mask
    target_shape, source_shape = map(Shape.from_mask, cropped_masks)
    pose = find_best_pose(target_shape, source_shape, rigid=rigid)
    quality = assess_shape_alignment(target_shape, source_shape, pose, rigid=rigid)
    progress(1, "Aligning")
    return ShapeAlignment(
        Mapping(after=pose.matrix),
        target_mask.grid,
        source_mask.grid,
        *cropped_masks,
        quality=quality.joined(get_inherited_quality({"the target": target_mask, "the source": source_mask})),
        source_parts=source_parts,
        make_report=build_alignment_report,
    )
