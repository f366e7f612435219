"""Every task, by the name of its command. The front ends know them from here alone."""

from collections.abc import Callable

from lungreg.commissioning.task import commission
from lungreg.course.task import accumulate_dose
from lungreg.dose.task import dose_statistics
from lungreg.emphysema.task import quantify_emphysema
from lungreg.evaluation.comparison.task import compare_methods
from lungreg.evaluation.task import evaluate
from lungreg.fusion.comparison.task import compare_function
from lungreg.fusion.task import fuse
from lungreg.inventory.task import build_inventory
from lungreg.models.task import train_model
from lungreg.motion.task import track
from lungreg.phantom.task import simulate_patient, simulate_sample
from lungreg.registration.task import register
from lungreg.segmentation.task import segment_lobes
from lungreg.shapes.task import align_shapes
from lungreg.tasks.declaration import Task, get_task

_FUNCTIONS: tuple[Callable[..., object], ...] = (
    register,
    track,
    dose_statistics,
    accumulate_dose,
    evaluate,
    commission,
    compare_methods,
    align_shapes,
    train_model,
    segment_lobes,
    quantify_emphysema,
    fuse,
    compare_function,
    build_inventory,
    simulate_patient,
    simulate_sample,
)
TASKS: dict[str, Task] = {task.name: task for task in map(get_task, _FUNCTIONS)}
