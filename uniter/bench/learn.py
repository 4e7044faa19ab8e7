"""Pretrains with the paper's recipe and with ours, and compares their scores against time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from uniter.bench.scenes import generate_scenes
from uniter.data.examples import ExampleTable
from uniter.data.store import Manifest
from uniter.errors import UniterError
from uniter.files import atomic, read_json, write_json
from uniter.tasks.pretraining import Source
from uniter.tasks.task import Runner
from uniter.train.config import PAPER_MIX, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.evaluate import open_evaluation
from uniter.train.pretrain import pretrain

SCENES = 6000
POINTS = 4  # on each run's curve
STEP_SHARE = 3 / 8  # of the paper's steps, which ours takes in under a third of the time
# For tiny, the best of a search on Flickr8k's dev photos. The others are the paper's.
PAPER_RATES = {"tiny": 5e-4, "base": 5e-5, "large": 5e-5}
TITLES = {"mlm": "MLM accuracy", "itm": "ITM accuracy", "recall": "Zero-shot mean recall"}
LABELS = {"paper": "The paper's", "default": "One pass", "equal-time": "One pass, in equal time"}

Result = dict[str, Any]


class Options(NamedTuple):
    """The options of `uniter bench learn`. docs/performance.md describes them."""

    examples: Path | None = None
    features: Path | None = None
    split: str = "val"
    model: str = "tiny"
    steps: int = 2400
    seeds: int = 1
    equal_time: bool = False
    recall_images: int = 200
    out: Path | None = None
    plot: Path = Path("learn.png")
    overrides: Sequence[str] = ()
    paper: Sequence[str] = ()
    default: Sequence[str] = ()


def bench_learn(options: Options) -> Result:
    """Return each recipe's mean `seconds` and `scores`, and under `runs` those of each seed."""
    if (options.examples is None) != (options.features is None):
        raise UniterError("Give both --examples and --features, or neither for generated scenes.")
    with TemporaryDirectory(prefix="uniter-bench-") as scratch:
        folder = options.out or Path(scratch)
        data = (
            options.examples or Path(scratch, "examples"),
            options.features or Path(scratch, "features"),
        )
        if options.examples is None:
            generate_scenes(Path(scratch), SCENES)
        ExampleTable(data[0]).rows(
            options.split
        )  # a wrong name should fail now, not after training
        runs = _Comparison(options, folder, *data).run()
    plot_runs(runs, options.plot)
    means = {
        key: {name: fmean(r[key] for r in runs[name]) for name in runs}
        for key in ("seconds", "cpu_seconds")
    }
    scores = {name: {k: fmean(r["scores"][k] for r in runs[name]) for k in TITLES} for name in runs}
    return means | {"scores": scores, "runs": runs, "plot": str(options.plot)}


@dataclass(frozen=True)
class _Comparison:
    """The runs on one data set. Those that `folder` holds already are not repeated."""

    options: Options
    folder: Path
    examples: Path
    features: Path

    def run(self) -> dict[str, list[Result]]:
        options, runs = self.options, dict[str, list[Result]]()
        mix = PAPER_MIX if Manifest.read(self.features).num_classes else PAPER_MIX | {"mrc_kl": 0}
        rate = f"optimizer={{learning_rate: {PAPER_RATES[options.model]:f}}}"
        paper = [
            f"data.captions.mix={mix}",
            "one_pass=null",
            "model.dropout=0.1",
            rate,
            *options.paper,
        ]
        recipes = {
            "paper": (options.steps, paper),
            "default": (math.ceil(options.steps * STEP_SHARE), options.default),
        }
        for seed in range(options.seeds):
            configs = {name: self._config(name, seed, *recipe) for name, recipe in recipes.items()}
            for name, config in configs.items():
                runs.setdefault(name, []).append(self._result(config))
        if options.equal_time:
            # CPU time is the steadier clock on a shared machine, but knows nothing of a GPU's.
            clock = "cpu_seconds" if runs["paper"][0]["device"] == "cpu" else "seconds"
            steps = int(
                runs["default"][0]["steps"] * runs["paper"][0][clock] / runs["default"][0][clock]
            )
            longer = (
                self._config("equal-time", s, steps, options.default) for s in range(options.seeds)
            )
            runs["equal-time"] = list(map(self._result, longer))
        return runs

    def _config(self, name: str, seed: int, steps: int, recipe: Sequence[str]) -> PretrainConfig:
        settings = {
            "output": self.folder / f"{name}-{seed}",
            "steps": steps,
            "seed": seed,
            "validate_every": -(-steps // POINTS),
            "save_every": 0,
            "data.captions.examples": self.examples,
            "data.captions.features": self.features,
        }
        overrides = [*(f"{k}={v}" for k, v in settings.items()), *self.options.overrides, *recipe]
        return load_config(PretrainConfig, f"one-pass-{self.options.model}", overrides)

    def _result(self, config: PretrainConfig) -> Result:
        model = pretrain(config, _Stopwatch(timing := config.output / "timing.json"))
        scores = config.output / f"scores-{self.options.split}-{self.options.recall_images}.json"
        if not scores.exists():
            write_json(scores, self._scores(model))
        device = read_json(config.output / "run.json")["device"]
        return read_json(timing) | {"device": device, "scores": read_json(scores)}

    def _scores(self, model: Path) -> dict[str, float]:
        """Score a model as any other: at the paper's masking, and ranking with ITM's head alone."""
        data = self.examples, self.features, self.options.split
        task, runner = _open(model, *data)
        scores = {}
        for name in "mlm", "itm":
            source = Source("", task.corpus, name, task.sharding, seed=[0])
            scores[name] = source.scores(runner)[f"/{name}/accuracy"]
        task, runner = _open(model, *data, "retrieval")
        task.settings.validation_images = self.options.recall_images
        return scores | {"recall": task.for_validation().evaluate(runner).scores["mean_recall"]}


def _open(*arguments: Any) -> tuple[Any, Runner]:
    model, task, *_, world = open_evaluation(*arguments)
    return task, world.runner(model.to(world.device, world.dtype))


class _Stopwatch:
    """A run's callback, which times all but the validations, and keeps their scores."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._timing: Result = {"seconds": 0.0, "cpu_seconds": 0.0, "curve": []}
        self._clocks = self._read_clocks()

    def __call__(self, line: dict[str, Any]) -> None:
        timing = self._timing
        if line["kind"] == "train":
            for name, now in self._read_clocks().items():
                timing[name] += now - self._clocks[name]
        else:
            scores = {name: line.get(f"captions/{name}/accuracy") for name in TITLES}
            timing["curve"].append({name: timing[name] for name in self._clocks} | scores)
        write_json(self._file, timing | {"steps": line["step"]})
        self._clocks = self._read_clocks()

    @staticmethod
    def _read_clocks() -> dict[str, float]:
        return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


def plot_runs(runs: dict[str, list[Result]], file: Path) -> None:
    """Draw each run's final scores as a dot, and its validations on the way as a line."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    clock = "cpu_seconds" if runs["paper"][0]["device"] == "cpu" else "seconds"
    for axes, (score, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        for colour, (name, results) in enumerate(runs.items()):
            ends = [(result[clock], result["scores"][score]) for result in results]
            axes.plot(*zip(*ends, strict=True), f"oC{colour}", label=LABELS[name])
            for result in results:
                curve = [point for point in result["curve"] if point[score] is not None]
                times, scores = ([point[key] for point in curve] for key in (clock, score))
                axes.plot(times, scores, f"C{colour}", alpha=0.4)
        axes.set(title=title, xlabel="CPU seconds" if clock == "cpu_seconds" else "Seconds")
        axes.set_xlim(left=0)
    figure.axes[-1].legend()
    with atomic(file) as scratch:
        figure.savefig(scratch, format="png", dpi=90)
