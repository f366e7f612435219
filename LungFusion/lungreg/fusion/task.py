"""The declaration of `fuse`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from lungreg.core.errors import InputError
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.fusion.quantification.surgery import build_measures
from lungreg.models.settings import ModelSettings, Prior
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, ImageInput, ModelInput, StructuresInput, parse_key_values

from .settings import FunctionModality, FusionMethod, FusionOptions

if TYPE_CHECKING:
    from .result import Fusion


def _parse_yes_or_no(word: str) -> bool:
    if word.lower() not in ("yes", "no", "true", "false"):
        raise InputError(f"{word!r} does not say whether the SPECT is corrected; write yes or no.")
    return word.lower() in ("yes", "true")


_YES_OR_NO = ArgumentSpec(value_type=str, nargs=1, gather=_parse_yes_or_no, metavar="yes|no")
_LOBE_NAME_PAIRS = ArgumentSpec(value_type=str, nargs="+", gather=parse_key_values, metavar="LOBE=SEGMENT")


@task(
    "fuse",
    {
        "transform.h5 lobes.seg.nrrd ct_on_spect.nrrd table.csv table.json function_on_ct.seg.nrrd": "",
        "ventilation_on_ct.nrrd ventilation_relative.nrrd": "ventilation",
        "perfusion_on_ct.nrrd perfusion_relative.nrrd": "perfusion",
        "vq_ratio.nrrd mismatch.nrrd defects.csv": "ventilation perfusion",
        "regions.seg.nrrd": "regions",
        "surgery.csv": "remove",
    },
)
def fuse(
    ct: Annotated[ImageInput, ArgumentSpec(is_flag=True)],
    lobes: Annotated[StructuresInput | None, ArgumentSpec(is_flag=True)] = None,
    *,
    ventilation: ImageInput | None = None,
    perfusion: ImageInput | None = None,
    spect_ct: ImageInput | None = None,
    regions: StructuresInput | None = None,
    lobe_names: Annotated[Mapping[str, str | int] | None, _LOBE_NAME_PAIRS] = None,
    zones: bool = False,
    method: FusionMethod = "predicted",
    modality: FunctionModality = "auto",
    attenuation_corrected: Annotated[bool | None, _YES_OR_NO] = None,
    leftover: float | None = None,
    resolution_mm: float | None = None,
    model: ModelInput | None = None,
    prior: Prior | ModelSettings = "bounded",
    remove: Sequence[str] = (),
    obstructed: Sequence[str] = (),
    fev1: float | None = None,
    dlco: float | None = None,
    fev1_percent: float | None = None,
    dlco_percent: float | None = None,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Fusion:
    """Tell each lobe's share of ventilation and perfusion.

    Parameters
    ----------
    ct
        The diagnostic CT, on which any lobes and regions were drawn. Or a whole DICOM export,
        whose CTs and tracers are told apart by their tags.
    lobes
        Named structures, or a label map with 1 LUL, 2 LLL, 3 RUL, 4 RML and 5 RLL. Without it,
        the lobes are segmented in the CT.
    ventilation, perfusion
        The reconstructed SPECT or PET, or a function map. One of the two is enough.
    spect_ct
        The low-dose CT of a hybrid scanner. The lobes are registered to it, and it gives the
        attenuation.
    regions
        Segments or any other regions of the lungs, each of which gets a row of its own.
    lobe_names
        Which name or label is which lobe, as in LUL=10, where that is not found by itself.
    zones
        Report three zones of equal height for each lung, instead of lobes.
    method
        Fit a predicted SPECT, use the thesis's mutual information, or take the scans as they lie.
    modality
        What the function images are. A map, such as iodine, lies on the CT and is only summed.
        With auto, the DICOM tags tell, or else the images.
    attenuation_corrected
        Whether the SPECT was corrected for attenuation. If omitted, its DICOM tags tell, or else
        the image. If it was not, the CT is used to do so.
    leftover
        Subtract this multiple of the ventilation's counts from the perfusion: 1 if both took
        equally long and one followed the other at once, 0 for none. If omitted, the DICOM times
        and isotopes tell.
    resolution_mm
        The SPECT's full width at half maximum; estimated if omitted.
    model
        A deformation model to use instead of the built-in breathing model.
    prior
        How the model holds the fit: within 3 standard deviations, by a penalty, or not at all.
    remove
        The lobes, lung or regions that surgery would remove, for a prediction of FEV1 or DLCO.
    obstructed
        The lobes or regions whose bronchi are obstructed, or a number of segments as in RLL=2.
        The prediction by counting segments leaves them out.
    fev1, dlco
        As measured before surgery: FEV1 in L or mL, DLCO in mL/min/mmHg or mmol/min/kPa.
    fev1_percent, dlco_percent
        As measured before surgery, in percent of the predicted normal value: 62 for 62%.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Fusion
        Its `table` holds the shares in percent. Its `transform` takes the SPECT's points to the CT's.

    Examples
    --------
    >>> result = lungreg.fuse("inhale.nrrd", "lobes.seg.nrrd", perfusion="perfusion.nrrd")
    >>> result.table.rows["RUL"].perfusion_percent < 5  # this simulated lobe is cold
    True
    """
    from .inputs import FusionSources
    from .pipeline import run_fusion

    options = FusionOptions(
        lobe_names=lobe_names,
        zones=zones,
        method=method,
        modality=modality,
        attenuation_corrected=attenuation_corrected,
        leftover=leftover,
        resolution_mm=resolution_mm,
        model=model,
        prior=ModelSettings.from_prior(prior),
        remove=remove,
        obstructed=obstructed,
        measures=build_measures(fev1, dlco, fev1_percent, dlco_percent),
        allow_mismatch=allow_mismatch,
    )
    sources = FusionSources(ct, spect_ct, {"perfusion": perfusion, "ventilation": ventilation}, lobes, regions)
    return run_fusion(sources, options, Progress(progress))
