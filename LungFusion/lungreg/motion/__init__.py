"""A 4D series: contours, points, ventilation and dose over the breathing cycle."""
