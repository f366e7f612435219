"""Prints the benchmark's tables: python Testing/benchmark.py DATA [--only TABLE ...] [--peers NAME ...]"""

import argparse
from importlib import import_module
from pathlib import Path

TABLES = (
    "pairs",
    "real_breaths",
    "ablation",
    "poses",
    "error_bound",
    "threads",
    "series",
    "reference_phase",
    "ventilation",
    "methods",
    "corrections",
    "other_images",
    "shapes",
    "models",
    "fusion",
    "fusion_variants",
    "fusion_hybrid",
    "lobes",
    "embolism",
    "emphysema",
    "perturbed",
    "deep_breaths",
    "changes",
    "scaling",
    "structures",
    "structure_changes",
    "batch_scaling",
    "dvh",
    "from_files",
    "waiting",
)
PEERS = ("greedy", "elastix", "deeds", "niftyreg", "demons", "icp")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of benchmark cases")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--quick", action="store_true", help="of the peers, only greedy gets the vessel maps")
    parser.add_argument("--slicer", help="its launcher, to time the logics and panels in `waiting`")
    arguments = parser.parse_args()
    extras = {"pairs": {"quick": arguments.quick}, "waiting": {"slicer": arguments.slicer}}
    for table in arguments.only:
        options = extras.get(table, {})
        import_module(f"benchmarks.{table}").run(arguments.data, arguments.peers, **options)
