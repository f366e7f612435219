"""Draws the extension's and the modules' icons: python Resources/draw_icons.py"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.interpolate import splev, splprep

ROOT = Path(__file__).parents[1]
SIZE = 512
OUTLINE = np.array([(30, 85), (32, 230), (45, 340), (110, 385), (195, 430), (205, 310), (160, 160), (85, 70), (30, 85)])
MAGENTA, GREEN, BLUE, AMBER = "#d6449b", "#3fbf6f", "#4d9de0", "#f4b942"


def trace_lung(side: int, scale: float = 1.0, squash: float = 1.0) -> list[tuple[float, float]]:
    x, y = splev(np.linspace(0, 1, 200), splprep(OUTLINE.T, s=0, per=True)[0])
    return list(zip(SIZE / 2 + side * x * scale, 250 + (70 + (y - 70) * squash - 250) * scale, strict=True))


def draw_icon(name: str) -> Image.Image:
    image = Image.new("RGBA", (SIZE, SIZE))
    pen = ImageDraw.Draw(image)
    pen.rounded_rectangle((0, 0, SIZE - 1, SIZE - 1), 80, "#1c2430")
    for side in (-1, 1):
        if name == "PFOFRegistration":
            pen.polygon(trace_lung(side), MAGENTA)
            pen.polygon(trace_lung(side, squash=0.75), GREEN)
        elif name == "ShapeSimilarity":
            pen.polygon(trace_lung(side, 0.65), AMBER)
            pen.line(trace_lung(side), BLUE, 18, "curve")
        elif name == "SDMTraining":
            for squash, colour in ((1.0, BLUE), (0.8, "white"), (0.6, AMBER)):
                pen.line(trace_lung(side, squash=squash), colour, 16, "curve")
        else:
            for squash, colour in ((1.0, BLUE), (0.7, AMBER), (0.42, MAGENTA)):
                pen.polygon(trace_lung(side, squash=squash), colour)
    return image.resize((128, 128), Image.Resampling.LANCZOS)


if __name__ == "__main__":
    draw_icon("LungFusion").save(ROOT / "Resources/LungFusion.png")
    for module in ROOT.glob("*/Resources/Icons"):
        draw_icon(module.parents[1].name).save(module / f"{module.parents[1].name}.png")
