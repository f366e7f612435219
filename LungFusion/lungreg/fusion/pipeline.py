"""Runs the stages of `fuse`."""

from dataclasses import replace

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress
from lungreg.core.provenance import derive_provenance
from lungreg.core.quality import Finding, Quality
from lungreg.fusion.anatomy.ct_anatomy import CtAnatomy
from lungreg.fusion.anatomy.hybrid import HybridAnatomy
from lungreg.fusion.quantification.function_image import analyze_maps, resolve_modality, validate_map_options
from lungreg.fusion.quantification.function_maps import FunctionMaps, compute_function_maps, compute_vq_ratio
from lungreg.fusion.quantification.segment_counting import list_counted_lobes, parse_obstructed
from lungreg.fusion.quantification.table import LobarTable, resolve_region_names
from lungreg.fusion.quantification.tabulation import (
    Tabulator,
    add_region_rows,
    build_cell_table,
    build_lobar_table,
    compute_overlap_fractions,
)
from lungreg.io.segmentations import Structures
from lungreg.models.file import load_model, load_optional_model
from lungreg.numerics.blas import limit_blas_threads
from lungreg.numerics.thread_pool import run_both
from lungreg.segmentation.scan import PreparedScan

from .analysis import FusionAnalysis, RegionAnalysis, analyze_hybrid, analyze_spect
from .duplicates import require_separate_acquisitions
from .inputs import FusionInputs, FusionSources, load_inputs, validate_options
from .quality import (
    assess_fusion,
    assess_maps,
    check_anatomy,
    check_assumed_modality,
    describe_corrections,
    describe_sources,
)
from .report import build_fusion_page
from .result import Fusion
from .settings import FusionOptions


@limit_blas_threads()
def run_fusion(sources: FusionSources, options: FusionOptions, progress: Progress) -> Fusion:
    """Register the lobes to the SPECT, and quantify each region. The parameters are those of `fuse`."""
    validate_options(options, sources)
    inputs = load_inputs(sources, options)
    model = load_optional_model(options.model) or load_model()
    if inputs.spect_ct is not None and model.kind != "breathing":
        raise InputError("With spect_ct the model stands for a breath; give a breathing model, or leave it out.")

    progress(0, "Finding the lobes")
    scan = PreparedScan.from_volume(inputs.ct)
    anatomy = CtAnatomy.from_inputs(scan, inputs, options, progress.start_stage(0, 0.2))
    _validate_prediction(anatomy, options)
    modality, modality_source = resolve_modality(inputs.images, anatomy, options)
    options, input_findings = replace(options, modality=modality), check_anatomy(scan, anatomy)
    notes = (*inputs.notes, *describe_sources(anatomy, modality, modality_source))

    analysis: RegionAnalysis
    if modality == "map":
        if inputs.spect_ct is not None:
            raise InputError("spect_ct has no effect on a function map; leave it out, or set modality to spect or pet.")
        validate_map_options(inputs.images, anatomy, options)
        analysis = analyze_maps(anatomy, inputs.images)
        quality = assess_maps(analysis, input_findings)
    else:
        if len(inputs.images) == 2:
            require_separate_acquisitions(*inputs.images.values())
        if inputs.spect_ct is None:
            analysis = analyze_spect(anatomy, inputs.images, model, options, progress.start_stage(0.2, 0.9))
        else:
            hybrid = HybridAnatomy.from_scans(inputs.spect_ct, scan, progress.start_stage(0.2, 0.5))
            analysis = analyze_hybrid(anatomy, hybrid, inputs.images, model, options, progress.start_stage(0.5, 0.9))
        if modality_source == "default":
            input_findings += check_assumed_modality(analysis)
        quality = assess_fusion(analysis, input_findings)
        notes += describe_corrections(analysis, options.attenuation_corrected is not None)

    progress(0.9, "Counting")
    result = _build_result(analysis, anatomy, inputs, options, quality, notes)
    progress(1, "Counting")
    return result


def _validate_prediction(anatomy: CtAnatomy, options: FusionOptions) -> None:
    """Raise `InputError` before the fit for an unknown name in `remove` or `obstructed`."""
    regions = build_cell_table(anatomy.partition, {}).describe_regions() if anatomy.partition else {}
    resolve_region_names(options.remove, anatomy.regions.names, list(regions))
    parse_obstructed(options.obstructed, list_counted_lobes(anatomy.regions.names), regions)


def _build_table(
    analysis: RegionAnalysis, anatomy: CtAnatomy, maps: FunctionMaps | None, emphysema_percents: Array
) -> LobarTable:
    """A failed fusion has no `maps`, and no percentages. `emphysema_percents` are of the lobes, then the regions."""
    regions, partition, has_percents = anatomy.regions, anatomy.partition, maps is not None
    tabulator = Tabulator(
        regions.volumes_ml, analysis.counts, maps.mismatched_fractions if maps else None, has_percents
    )
    table = build_lobar_table(regions, tabulator, emphysema_percents[: len(regions.names)])
    if partition is None:
        return table
    mask = maps.mismatch_mask if maps else None
    mismatched = compute_overlap_fractions(mask, partition.cells) if mask else None
    tabulator = Tabulator(partition.cells.volumes_ml, analysis.cell_counts, mismatched, has_percents)
    return add_region_rows(table, partition, tabulator, emphysema_percents[len(regions.names) :])


def _describe_method(analysis: RegionAnalysis, options: FusionOptions) -> str:
    if not isinstance(analysis, FusionAnalysis):
        return "none"
    if analysis.hybrid:
        return f"CT to CT, then {options.method}"
    is_aligned = not analysis.lobe_fit.is_registered and options.method != "none"
    return "none needed: the scans are aligned" if is_aligned else options.method


def _build_result(
    analysis: RegionAnalysis,
    anatomy: CtAnatomy,
    inputs: FusionInputs,
    options: FusionOptions,
    fit_quality: Quality,
    notes: tuple[Finding, ...],
) -> Fusion:
    """Build the table and the maps. A failed fit has no maps; an inherited failure prevents only the prediction."""
    ct, images, counts = inputs.ct, inputs.images, analysis.counts
    tracers, fit, leftover = [*analysis.tracers.values()], analysis.fit, analysis.leftover.factor
    names, fractions = anatomy.regions.names, analysis.region_fractions
    maps, density = run_both(
        lambda: None if fit_quality.failed else compute_function_maps(fit, fractions, counts, leftover, names),
        anatomy.measure_emphysema,
    )
    quality = fit_quality.joined(inputs.consistency, *([maps.quality] if maps else []))
    spect_image, ct_provenance = images[tracers[0].name], derive_provenance(ct.provenance, quality)
    table = _build_table(analysis, anatomy, maps, density[0])
    structures = [
        replace(s, provenance=derive_provenance(spect_image.provenance, quality)) for s in analysis.structures
    ]
    ratio = (
        compute_vq_ratio(tracers, structures, leftover, maps.reference_points) if len(tracers) == 2 and maps else None
    )
    reconstructions = analysis.reconstructions if isinstance(analysis, FusionAnalysis) else {}
    surgery = None
    if options.remove and not quality.failed:
        surgery = table.build_surgery_table(options.remove, obstructed=options.obstructed, **options.measures)
    return Fusion(
        analysis.mapping,
        spect_image.grid,
        ct.grid,
        method=_describe_method(analysis, options),
        modality=options.modality,
        table=table,
        segments=anatomy.segment_names,
        structures=Structures(structures),
        ventilation_shift=tuple(tracers[-1].shift.tolist()),
        ratio=ratio,
        attenuation_corrected={name: each.resolved_corrected for name, each in reconstructions.items()},
        leftover=leftover,
        correction_notes=notes + density[1],
        counts_on_ct={name: replace(v, provenance=ct_provenance) for name, v in maps.counts.items()} if maps else {},
        function=Structures([replace(s, provenance=ct_provenance) for s in maps.structures] if maps else []),
        defects=maps.defects if maps else None,
        function_images={n: replace(v, provenance=ct_provenance) for n, v in maps.images.items()} if maps else {},
        surgery=surgery,
        quality=quality,
        provenances=(spect_image.provenance, ct.provenance),
        ct=ct,
        ct_regions=anatomy.partition.structures if anatomy.partition else None,
        tracers=images,
        build_page=build_fusion_page,
    )
