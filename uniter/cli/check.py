"""Find what is wrong with a run's config and data, or with a feature store; or compare two."""

import argparse
import json
import logging
from typing import Any

from uniter.errors import UniterError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="CONFIG|STORE", help="a YAML file, a preset's name, or a feature store")
    add("rest", metavar="key=value|STORE", nargs="*", help="overrides, or a store to compare with")
    add("--quick", action="store_true", help="read only a sample of the features")
    add("--leaks", metavar="DIR", help="list there the training images that evaluation has too")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from uniter.train.accounting import RowAccount
    from uniter.train.checks import Finding
    from uniter.train.checks.report import check

    # The report has these warnings, which each attempt at opening the data would repeat.
    corpus_log = logging.getLogger("uniter.data.corpus")
    corpus_log.disabled = True
    try:
        report = check(arguments.target, arguments.rest, arguments.quick, arguments.leaks)
    finally:
        corpus_log.disabled = False
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for finding in report["findings"]:
            print(Finding(**finding), end="\n\n")
        _show_facts(report)
        for account in report.get("rows", []):
            print(RowAccount(**account))
    if report["faults"]:
        rest = "" if report["complete"] else " Some checks can be made only once they are mended."
        raise UniterError(f"Faults found: {report['faults']}.{rest}")
    if not arguments.json:
        print(f"No faults. Warnings: {len(report['findings'])}.")


def _show_facts(report: dict[str, Any]) -> None:
    if plan := report.get("run"):
        print("{steps:,} steps of {examples_per_step:,} examples".format(**plan))
        for name, data in plan["data"].items():
            print(f"  {name}: {data['examples']:,} training examples, {data['epochs']:,.2f} epochs")
    for store in report.get("stores", []):
        print(
            "{store}: {images:,} images, {regions:,} regions, {feature_size} wide, "
            "{num_classes} classes, from the detector {detector}".format(**store)
        )
    if comparison := report.get("comparison"):
        print("Over {compared_images:,} of {shared_images:,} shared images".format(**comparison))
        labels = {
            "box_iou": "IoU of the first's boxes with the closest of the second's",
            "matched_share": "share of the first's regions that have a match (IoU 0.5 or more)",
            "feature_cosine": "feature cosine of matched regions",
            "unmatched_cosine": "feature cosine of regions that do not match, for comparison",
        }
        for key, label in labels.items():
            figure = "  n/a" if comparison[key] is None else f"{comparison[key]:5.3f}"
            print(f"  {figure}  {label}")
        print(f"Least overlap: {', '.join(comparison['least_overlap'])}")
