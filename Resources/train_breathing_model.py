"""Trains the built-in model: python Resources/train_breathing_model.py DIRECTORY

DIRECTORY has one CSV for each breath, with the columns inhale x, y, z and exhale x, y, z.
"""

import sys
from pathlib import Path

import numpy as np

import lungreg
from lungreg.models.file import BUILT_IN_MODEL_PATH

CREDIT = (
    "Trained on correspondences from Lung250M-4B (University of Luebeck; its Learn2Reg and TCIA parts; "
    "CC BY), as published in multimodallearning/UnleashingRegistration."
)


def train_breathing_model(directory: Path) -> "lungreg.DeformationModel":
    """Train the model from the CSV files in `directory`."""
    tables = [np.loadtxt(path, delimiter=",", skiprows=1) for path in sorted(directory.glob("*.csv"))]
    breaths = [(table[:, :3], table[:, 3:]) for table in tables]
    # Mirrored, since the data do not say which side is left.
    return lungreg.train_model(breaths=breaths, variance=0.99, mirror=True, credit=CREDIT)


if __name__ == "__main__":
    model = train_breathing_model(Path(sys.argv[1]))
    model.save(BUILT_IN_MODEL_PATH, overwrite=True)
    print(model.summary(), f"{BUILT_IN_MODEL_PATH.stat().st_size} bytes", sep="\n")
