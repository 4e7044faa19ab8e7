"""Time uniter beside the baselines, on this machine."""

import argparse
import json
import pkgutil
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from uniter.cli.process import tune_process
from uniter.cli.tables import markdown_table

# These build a run on generated data, and take the same options.
THROUGHPUT = {
    "pretrain": "pretraining, beside transformers' layers",
    "zero": "pretraining under DeepSpeed, beside our plain engine",
    "vqa": "finetuning for VQA, beside transformers' layers",
    "retrieval": "scoring all pairs, beside transformers' layers",
    "loader": "loading steps, beside iterating with webdataset",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(required=True, metavar="BENCHMARK", dest="name")

    def benchmark(name: str, about: str, show: Any, repeats: int = 0) -> Any:
        """Add a benchmark, and return the function that adds an option to it."""
        command = benchmarks.add_parser(name, help=about, description=about)
        command.set_defaults(show=show)
        add = command.add_argument
        add("--json", action="store_true", help="print the result as JSON")
        if repeats:
            passes = f"timed passes (default: {repeats})"
            add("--repeats", type=positive, default=repeats, help=passes)
        return add

    for name, about in THROUGHPUT.items():
        add = benchmark(name, about, _show_speeds, repeats=3)
        add("--model", default="base", help="tiny, base (default), large or a JSON file")
        add("--lengths", choices=["paper", "short", "long"], default="paper", help="of sequences")
        add("--examples-per-step", type=positive, help="default: 400 on a GPU, 40 on a CPU")
        add("--precision", choices=["bf16", "fp16", "fp32"], help="default: the fastest")
        add("--profile", action="store_true", help="also say where our time goes")
        add("overrides", metavar="key=value", nargs="*", help="settings of the run")
    add = benchmark("predict", "prediction, beside transformers' layers", _show_predict, repeats=3)
    add("--model", default="base", help="tiny, base (default), large or a JSON file")
    benchmark("extract", "extraction, beside a loop over single images", _show_speeds, repeats=3)
    benchmark("kernels", "each Triton kernel, beside the library", _show_kernels)
    benchmark("fusion", "fusions, beside their direct formulas", _show_fusion, repeats=15)
    about = "every command and Python call, on a small and a large input"
    benchmark("commands", about, _show_commands)
    _add_learn_options(
        benchmark("learn", "scores against time, beside the paper's recipe", _show_learn)
    )
    add = benchmark("scale", "start-up and memory at the paper's corpus size", _show_scale)
    add("--fraction", type=float, default=1.0, help="of that size (default: 1)")


def _add_learn_options(add: Any) -> None:
    add = partial(add, default=argparse.SUPPRESS)  # `learn.Options` has the defaults
    add("--examples", type=Path, help="a table of captions (default: generated scenes)")
    add("--features", type=Path, help="their feature store")
    add("--split", help="on which the final models are scored (default: val)")
    add("--model", choices=["tiny", "base", "large"], help="default: tiny")
    add("--steps", type=positive, help="of the paper's recipe (default: 2400); ours takes 3/8")
    add("--seeds", type=positive, help="runs of each recipe (default: 1)")
    add("--equal-time", action="store_true", help="also train ours for as long as the paper's")
    add("--recall-images", type=positive, help="how many are ranked (default: 200)")
    add("--out", type=Path, help="a folder that keeps the runs, and from which a repeat resumes")
    add("--plot", type=Path, help="default: learn.png")
    for recipe in "paper", "default":
        add(f"--{recipe}", metavar="key=value", action="append", help="a setting of that recipe")
    add("overrides", metavar="key=value", nargs="*", help="settings of both")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):  # where DeepSpeed logs
        result = _measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        arguments.show(result)


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """Import and run the function `bench_NAME`, from `throughput` or from the module NAME."""
    name = arguments.name
    module = "throughput" if name in THROUGHPUT else name
    bench = pkgutil.resolve_name(f"uniter.bench.{module}:bench_{name}")
    if name in THROUGHPUT:
        from uniter.bench.workload import Options

        flags = {key: getattr(arguments, key) for key in ("examples_per_step", "precision")}
        arguments.overrides[:0] = [f"{key}={value}" for key, value in flags.items() if value]
        return bench(Options(*(getattr(arguments, field) for field in Options._fields)))
    if name == "predict":
        return bench(arguments.model, arguments.repeats)
    if name == "learn":
        from uniter.bench import learn

        given = vars(arguments).items()
        return bench(learn.Options(**{k: v for k, v in given if k in learn.Options._fields}))
    if name == "scale":
        return bench(arguments.fraction, partial(tune_process, runs_networks=True))
    return bench(arguments.repeats) if "repeats" in arguments else bench()


def _show_speeds(result: dict[str, Any]) -> None:
    unit, rows = result["unit"], {}
    for name, speed in result[f"{unit}_per_second"].items():
        rows[name] = {
            f"{unit}/s": f"{speed:,.0f}" if speed > 100 else f"{speed:.2f}",
            "range": "{:,.5g} to {:,.5g}".format(*result["range"][name]),
            "first step": f"{result['seconds_to_first_step'][name]:.1f} s",
            "peak memory": f"{result['peak_memory_gb'][name]:.2f} GB",
        }
        if limit := result.get("matmul_limit"):
            rows[name]["of the matmul limit"] = f"{speed / limit:.0%}"
    print(", ".join(f"{k}={v}" for k, v in result.items() if not isinstance(v, dict)))
    print(markdown_table("", rows, str))
    for name, shares in result["profiles"].items():
        operators = {operator[:80]: {"share": share} for operator, share in shares.items()}
        print(markdown_table(name, operators, "{:.1%}".format))
    for name, speedup in result["speedups"].items():
        print(f"{name} runs at {speedup:.2f}x the fastest baseline")


def _show_predict(result: dict[str, Any]) -> None:
    speeds = result["examples_per_second"]
    rows = {name: {f"batches of {n}": speeds[n][name] for n in speeds} for name in speeds["1"]}
    print("Examples/s of UNITER-{model} for VQA on {device}, threads={threads}".format(**result))
    print(markdown_table("", rows, "{:,.1f}".format))
    for size, speedups in result["speedups"].items():
        name = max(speedups, key=speedups.get)
        print(f"In batches of {size}, {name} runs at {speedups[name]:.2f}x the fastest baseline")


def _show_learn(result: dict[str, Any]) -> None:
    rows = {
        name: {"seconds": f"{seconds:,.0f}"}
        | {k: f"{v:.3f}" for k, v in result["scores"][name].items()}
        for name, seconds in result["seconds"].items()
    }
    print(markdown_table("recipe", rows, str))
    print(f"The plot is {result['plot']}")


def _show_kernels(result: dict[str, Any]) -> None:
    rows = {
        case["name"]: {f"speedup, {mode}": value for mode, value in case["speedup"].items()}
        | {f"error of {name}": value for name, value in case["largest_error"].items()}
        for case in result["cases"]
    }
    print("{tokens:,} tokens on {device}".format(**result))
    print(markdown_table("kernel", rows, "{:.3g}".format))


def _show_fusion(result: dict[str, Any]) -> None:
    print("Forward and backward on {device}, fp32, median {clock} time".format(**result))
    print(f"  {'fusion':12}{'widths':26}{'batch':>5}{'uniter':>12}{'direct':>12}{'speedup':>9}")
    for case in result["cases"]:
        widths = f"{', '.join(map(str, case['input_dims']))} -> {case['output_dim']}"
        times = "{uniter:9.2f} ms{direct:9.2f} ms".format(**case["milliseconds"])
        print(f"  {case['fusion']:12}{widths:26}{case['batch']:5}{times}{case['speedup']:8.2f}x")


def _show_commands(result: dict[str, Any]) -> None:
    columns = "start-up", "small input", "small", "large input", "large"
    rows = {name: {c: case.get(c, "") for c in columns} for name, case in result["cases"].items()}
    print("CPU seconds on one thread of {device}".format(**result))
    print(markdown_table("", rows, lambda cell: cell if isinstance(cell, str) else f"{cell:.3g}"))


def _show_scale(result: dict[str, Any]) -> None:
    print("{pairs:,} generated pairs, {images:,} images, {cache_gb:.2f} GB cached".format(**result))
    print(markdown_table("start", result["starts"], "{:.2f}".format))
