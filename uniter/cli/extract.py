"""Extract region features from images into a feature store."""

import argparse
import os
from pathlib import Path

from uniter.cli.tables import add_encoding_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGES", help="folders, zips, tars or Parquet")
    add("--out", required=True, type=Path, metavar="DIR", help="the store to create or continue")

    add = parser.add_argument_group("detector").add_argument
    add(
        "--detector",
        metavar="NAME",
        help="siglip, detr, grid, dino, detectron2, detectron2-imagenet or visual-genome "
        "(default: the store's own, or siglip for a new one)",
    )
    add("--proposer", metavar="NAME", help="finds boxes: grid, detr, detectron2 or visual-genome")
    add("--describer", metavar="HUB_ID", help="describes them: any timm or transformers backbone")
    add("--vocabulary", type=Path, metavar="FILE", help="for SigLIP's soft labels: a class a line")
    add("--weights", metavar="FILE", help="the detector's or proposer's: a file or a hub id")
    add("--config", metavar="YAML", help="for detectron2: a file, or a name in its model zoo")
    add("--image-size", type=int, metavar="PIXELS", help="the short side that images are scaled to")

    group = parser.add_argument_group("boxes")
    either = group.add_mutually_exclusive_group().add_argument
    either("--num-boxes", type=box_count, default="10-100", metavar="N[-M]", help="default: 10-100")
    either("--boxes", type=Path, metavar="FILE", help="your own: COCO JSON, or any table")
    add = group.add_argument
    add("--threshold", type=float, default=0.2, metavar="P", help="confidence (default: 0.2)")
    add(
        "--column",
        action="append",
        default=[],
        metavar="NAME=HEADING",
        help="the table's heading for image, x1, y1, x2 or y2",
    )
    add_encoding_argument(group)

    add = parser.add_argument_group("running").add_argument
    add("--batch-size", type=int, default=8, metavar="N", help="default: 8")
    add("--replace", action="store_true", help="extract anew the photos that have been edited")
    add("--device", help="default: this process's GPU, if there is one")
    add("--precision", choices=["bf16", "fp16", "fp32"], help="default: the device's fastest")
    add(
        "--part",
        type=part,
        default=f"{os.environ.get('RANK', 0)}/{os.environ.get('WORLD_SIZE', 1)}",
        metavar="I/N",
        help="take share I, from 0, of N (default: a launcher's RANK/WORLD_SIZE)",
    )


def box_count(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    return int(low), int(high or low)


def part(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    return index, count


def run(arguments: argparse.Namespace) -> None:
    from uniter.extract import BoxRule, Runtime, SuppliedBoxes, extract
    from uniter.extract.detectors import choose_detector

    columns = dict(column.partition("=")[::2] for column in arguments.column)
    boxes = (
        SuppliedBoxes(arguments.boxes, columns, arguments.encoding)
        if arguments.boxes
        else BoxRule(arguments.num_boxes[0], arguments.num_boxes[1], arguments.threshold)
    )
    names = ("proposer", "describer", "weights", "config", "image_size", "vocabulary")
    options = {name: getattr(arguments, name) for name in names}
    detector = choose_detector(
        arguments.out,
        arguments.detector,
        runtime=Runtime(arguments.device, arguments.precision),
        **{name: value for name, value in options.items() if value is not None},
    )
    part_number, num_parts = arguments.part
    summary = extract(
        arguments.images,
        arguments.out,
        detector,
        boxes,
        arguments.batch_size,
        part_number,
        num_parts,
        arguments.replace,
    )
    print(summary)
    if isinstance(boxes, SuppliedBoxes):
        print(boxes.summary())
