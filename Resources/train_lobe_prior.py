"""Trains the prior of `segment_lobes`: python Resources/train_lobe_prior.py DIRECTORY

DIRECTORY has one NRRD label map for each subject, with voxels of 1.5 mm: 1 LUL, 2 LLL, 3 RUL, 4 RML, 5 RLL.
"""

import sys
from pathlib import Path

import lungreg
from lungreg.core.volume import Volume
from lungreg.segmentation.fissures.prior import LEFT_LOBE_SETS, PRIOR_PATH, RIGHT_LOBE_SETS, save_models
from lungreg.segmentation.fissures.training import train_lung_model

CREDIT = (
    "Trained on 72 lobe maps of the TotalSegmentator data set, version 1 (Wasserthal et al., University Hospital "
    "Basel; doi:10.5281/zenodo.6802614; CC BY 4.0), as published in OliverrrD/lobe_seg_downsampled."
)


def read_label_maps(directory: Path) -> list[Volume]:
    """Return every second voxel of each label map in `directory`."""
    volumes = (Volume.from_image(lungreg.read_image(path)) for path in sorted(directory.glob("*.nrrd")))
    subsampled = (volume.crop((slice(None, None, 2),) * 3) for volume in volumes)
    return [volume.with_values(volume.array.copy()) for volume in subsampled]


if __name__ == "__main__":
    label_maps = read_label_maps(Path(sys.argv[1]))
    save_models([train_lung_model(label_maps, labels) for labels in (*LEFT_LOBE_SETS, *RIGHT_LOBE_SETS)], CREDIT)
    print(f"{PRIOR_PATH.stat().st_size} bytes")
