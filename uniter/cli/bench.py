"""Time uniter beside the baselines, on this machine."""

import argparse
import json
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(required=True, metavar="BENCHMARK")
    pretrain = benchmarks.add_parser("pretrain", help="pretraining, beside transformers' layers")
    pretrain.set_defaults(measure=_measure_pretrain, show=_show_pretrain)
    pretrain.add_argument(
        "--model", default="base", help="tiny, base (default), large or a JSON file"
    )
    pretrain.add_argument(
        "--examples-per-step", type=int, help="default: 400 on a GPU, 40 on a CPU"
    )
    pretrain.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="default: the fastest"
    )
    fusion = benchmarks.add_parser("fusion", help="fusions, beside their direct formulas")
    fusion.set_defaults(measure=_measure_fusion, show=_show_fusion)
    for benchmark, repeats in (pretrain, 3), (fusion, 15):
        benchmark.add_argument(
            "--repeats", type=positive, default=repeats, help="timed passes (default: %(default)s)"
        )
    scale = benchmarks.add_parser("scale", help="start-up and memory at the paper's corpus size")
    scale.set_defaults(measure=_measure_scale, show=_show_scale)
    scale.add_argument("--fraction", type=float, default=1.0, help="of that size (default: 1)")
    for benchmark in benchmarks.choices.values():
        benchmark.add_argument("--json", action="store_true", help="print the result as JSON")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    result = arguments.measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        arguments.show(result)


def _measure_pretrain(arguments: argparse.Namespace) -> dict[str, Any]:
    from uniter.bench.pretrain import bench_pretrain

    return bench_pretrain(
        arguments.model, arguments.examples_per_step, arguments.precision, arguments.repeats
    )


def _show_pretrain(result: dict[str, Any]) -> None:
    print("{model} on {device}, {precision}, {examples_per_step} examples a step".format(**result))
    for name, speed in result["tokens_per_second"].items():
        low, high = result["range"][name]
        print(f"  {name:22} {speed:10,.0f} tokens/s  ({low:,.0f} to {high:,.0f})")
    print(f"uniter runs at {result['speedup']:.2f}x the faster baseline")


def _measure_fusion(arguments: argparse.Namespace) -> dict[str, Any]:
    from uniter.bench.fusion import bench_fusion

    return bench_fusion(arguments.repeats)


def _show_fusion(result: dict[str, Any]) -> None:
    print("Forward and backward on {device}, fp32, median {clock} time".format(**result))
    print(f"  {'fusion':12}{'widths':26}{'batch':>5}{'uniter':>12}{'direct':>12}{'speedup':>9}")
    for case in result["cases"]:
        widths = f"{', '.join(map(str, case['input_dims']))} -> {case['output_dim']}"
        times = "{uniter:9.2f} ms{direct:9.2f} ms".format(**case["milliseconds"])
        print(f"  {case['fusion']:12}{widths:26}{case['batch']:5}{times}{case['speedup']:8.2f}x")


def _measure_scale(arguments: argparse.Namespace) -> dict[str, Any]:
    from uniter.bench.scale import bench_scale

    return bench_scale(arguments.fraction)


def _show_scale(result: dict[str, Any]) -> None:
    from uniter.cli.tables import markdown_table

    print("{pairs:,} generated pairs, {images:,} images, {cache_gb:.2f} GB cached".format(**result))
    print(markdown_table("start", result["starts"], "{:.2f}".format))
