"""Time uniter beside the baselines, on this machine."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=["pretrain"])
    parser.add_argument(
        "--model", default="base", help="tiny, base (default), large or a JSON file"
    )
    parser.add_argument("--examples-per-step", type=int, help="default: 400 on a GPU, 40 on a CPU")
    parser.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="default: the fastest"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed passes (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    from uniter.bench.pretrain import bench_pretrain

    result = bench_pretrain(
        arguments.model, arguments.examples_per_step, arguments.precision, arguments.repeats
    )
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    print("{model} on {device}, {precision}, {examples_per_step} examples a step".format(**result))
    for name, speed in result["tokens_per_second"].items():
        low, high = result["range"][name]
        print(f"  {name:22} {speed:10,.0f} tokens/s  ({low:,.0f} to {high:,.0f})")
    print(f"uniter runs at {result['speedup']:.2f}x the faster baseline")
