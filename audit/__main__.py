"""Audit error rates and power by simulation. Exits with status 1 if any row fails."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from audit import (
    adaptive,
    approximate,
    cluster_sizes,
    clusters,
    conditional,
    cycles,
    dispersions,
    effects,
    hostile,
    level,
    permanova,
    power,
    screens,
    serial,
    strata,
    tail,
    useful,
)
from audit.run import Run
from benchmarks import filters, machine

SECTIONS = {
    "level": level.report_section,
    "power": power.report_section,
    "cycles": cycles.report_section,
    "strata": strata.report_section,
    "clusters": clusters.report_section,
    "cluster_sizes": cluster_sizes.report_section,
    "serial": serial.report_section,
    "approximate": approximate.report_section,
    "hostile": hostile.report_section,
    "useful": useful.report_section,
    "tail": tail.report_section,
    "adaptive": adaptive.report_section,
    "effects": effects.report_section,
    "conditional": conditional.report_section,
    "permanova": permanova.report_section,
    "dispersions": dispersions.report_section,
    "screens": screens.report_section,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m audit", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--small", action="store_true", help="fewer data sets, and no tail")
    parser.add_argument("--only", nargs="+", default=[], metavar="FILTER", help=filters.HELP)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    with ProcessPoolExecutor(machine.count_cores(), multiprocessing.get_context("spawn")) as pool:
        run = Run(pool, args.small, args.only)
        for section in args.sections or SECTIONS:
            SECTIONS[section](run)
    if not run.row_count:
        parser.error("no row was selected")
    print(f"\n{run.failure_count} of {run.row_count} rows failed.")
    return 1 if run.failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
