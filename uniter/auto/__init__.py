"""`fit` goes from a table and photos to a model, by the calls that a user could make by hand."""

import hashlib
import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from uniter.auto.examples import MAX_ROWS, NO_TEXT, Examples, read_examples
from uniter.auto.recipe import REGIONS, choose_recipe, is_english, minutes_left, task_settings
from uniter.auto.report import write_report
from uniter.data.store import FeatureStore
from uniter.data.store.format import MANIFEST, Manifest
from uniter.data.tables import TableSource, as_sources, open_table
from uniter.errors import UniterError
from uniter.extract import Detector, extract
from uniter.extract.detectors import choose_detector
from uniter.extract.detectors.text_vectors import text_tower_of
from uniter.extract.sources import open_images
from uniter.files import atomic, read_json, write_json
from uniter.inference.predictor import Predictor
from uniter.loading.parts import load_tokenizer
from uniter.train.config import FinetuneConfig
from uniter.train.config_file import load_config
from uniter.train.engine.trackers import check_trackers
from uniter.train.finetune import finetune
from uniter.train.log import Callback

RECORD, CONFIG = "fit.json", "config.yaml"
WEIGHTS = ("model", "checkpoints", "best")
WRITTEN = (RECORD, CONFIG, "examples", "report.html", "predictions", "run.json", "log.jsonl")


def fit(
    table: TableSource,
    images: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    task: str | None = None,
    minutes: float = 15,
    *,
    columns: Mapping[str, str] | None = None,
    detector: Detector | str | None = None,
    weights: Path | str | None = None,
    settings: Sequence[str] | Mapping[str, Any] = (),
    callback: Callback | None = None,
    encoding: str = "utf-8",
) -> Predictor:
    """Train a model in `out` on a table and its photos, or resume doing so, and report on it.

    Args:
        table: a file, a DataFrame, a `datasets` object or an Arrow table.
        images: a folder, a zip or a tar. By default, the photos that the table holds, or whose
            paths it has.
        task: vqa, retrieval, classification, multilabel or regression. By default the columns tell.
        minutes: caps the steps, at those that should fit in what extraction leaves of this time.
            After a longer extraction, they still get a tenth of its time.
        columns: the heading of the image, text, label or split, or "" for none.
        detector: by default `siglip`, or that of a feature store which is in `out` already.
        weights: a named detector's, if they are not its usual ones.
        settings: overrides of the config that is chosen, as `key=value` or in a dict.
        callback: that of `finetune`.
    """
    started = time.monotonic()
    if not 0 < minutes < inf:
        raise UniterError(f"--minutes is {minutes}. Give a number above 0.")
    if out is None:
        raise UniterError('Name a folder for the run, as in out="runs/mine".')
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UniterError(f"fit takes one process. Launch `uniter finetune OUT/{CONFIG}` instead.")
    settings = _as_overrides(settings)
    out, store = Path(out).resolve(), Path(out).resolve() / "features"
    table = open_table(table, encoding)
    table.check_size(MAX_ROWS)
    with open_images(as_sources(table if images is None else images), out) as photos:
        files = {file.key: file for file in photos}
        examples = read_examples(table, list(files), task, columns or {}, encoding)
        print(examples.choice, flush=True)
        # A mistake in the settings should show before the slow part.
        config = _choose_config(examples, len(examples.rows), minutes, out, settings)
        check_trackers(config)
        digest = hashlib.sha256(json.dumps(examples.rows).encode()).hexdigest()
        request = {"task": examples.task, "rows or photos": digest, "minutes": minutes}
        with _claim(out, request | {"settings": list(settings)}):
            detector = _open_detector(store, detector, weights, config)
            print(extract(photos, store, detector, only=examples.photos))
            if not (out / CONFIG).exists():
                print(summary := examples.write(out / "examples", store))
                left = minutes_left(minutes, spent=(time.monotonic() - started) / 60)
                count, region_counts = summary.splits["train"], FeatureStore(store).counts.tolist()
                config = _choose_config(examples, count, left, out, settings, region_counts)
                _write_config(out / CONFIG, config.model_dump(mode="json", exclude_unset=True))
            config = load_config(FinetuneConfig, out / CONFIG, _paths(out))
            length = f"{config.epochs:g} epochs in" if config.epochs else f"{config.steps:,}"
            print(
                f"Training {config.model.checkpoint or config.model.preset} for {length} "
                f"steps of {config.examples_per_step}, as {out / CONFIG} says.",
                flush=True,
            )
            model = finetune(config, callback)
            predictor = Predictor.from_pretrained(model, detector=detector)
            scores = write_report(config, predictor, files, examples.choice)
    text = ["--text", "TEXT"] if examples.has_text else []
    verb, where = ("predict", ["--image", "PHOTO"])
    if config.task_class().ranks_pairs:
        is_folder = isinstance(images, str | os.PathLike) and Path(images).is_dir()
        verb, where = "search", ["--images", str(images if is_folder else store)]
    command = shlex.join(["uniter", verb, str(model), *where, *text])
    print(f"\n{scores}\nCurves and mistakes: {out / 'report.html'}\nTry it: {command}")
    return predictor


def _as_overrides(settings: Sequence[str] | Mapping[str, Any]) -> Sequence[str]:
    if not isinstance(settings, Mapping):
        return [settings] if isinstance(settings, str) else settings
    return [
        f"{key}={value if isinstance(value, str | os.PathLike) else json.dumps(value, default=str)}"
        for key, value in settings.items()
    ]


def _choose_config(
    examples: Examples,
    count: int,
    minutes: float,
    out: Path,
    settings: Sequence[str],
    region_counts: Sequence[int] = (REGIONS,),
) -> FinetuneConfig:
    """Return the config for `count` training examples, with the user's `settings` applied."""
    texts, task = [row["text"] for row in examples.rows], examples.task
    mean_words = fmean(len(text.split()) for text in texts)

    def build(english: bool) -> FinetuneConfig:
        has_gpu = torch.cuda.is_available()
        values = choose_recipe(task, count, mean_words, english, has_gpu, minutes, region_counts)
        values["task"] = task_settings(task, examples.rows) | values["task"]
        values["data"] = {"validation_split": "val"}
        if any(
            setting.startswith(("model.preset=", "model.from_scratch=")) for setting in settings
        ):
            values["model"] = {}  # a checkpoint of our choice would override theirs
        if not examples.has_text:
            values["probe"] = {"sentence_encoder": None}
            values["task"]["default_text"] = NO_TEXT
        with TemporaryDirectory() as scratch:
            _write_config(path := Path(scratch, CONFIG), values)
            return load_config(FinetuneConfig, path, [*settings, *_paths(out)])

    config = build(english=True)
    return config if is_english(texts, load_tokenizer(config.model)) else build(english=False)


def _paths(out: Path) -> list[str]:
    """Return the overrides that keep a run in its folder, even once that has moved."""
    return [f"output={out}", *(f"data.{name}={out / name}" for name in ("examples", "features"))]


def _write_config(path: Path, values: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        scratch.write_text(yaml.safe_dump(values, sort_keys=False))


@contextmanager
def _claim(out: Path, request: dict[str, Any]) -> Iterator[None]:
    """Lock the folder for this request. Until it has weights, it may go to another request."""
    record = read_json(out / RECORD) if (out / RECORD).is_file() else None
    if not (isinstance(record, dict) and record.keys() == request.keys()):
        names = *WRITTEN, *WEIGHTS, *["features"] * (not (out / "features" / MANIFEST).exists())
        if taken := [out / name for name in names if os.path.lexists(out / name)]:
            raise UniterError(f"{taken[0]} exists, and fit did not make it. Give another --out.")
    elif (changed := [key for key in request if request[key] != record[key]]) and any(
        any((out / name).glob("[!.]*")) for name in WEIGHTS
    ):
        raise UniterError(
            f"{out} holds a run that began with other {' and '.join(changed)}. To resume it, undo "
            "the change to the table or the options. To start anew, give another --out; a copy of "
            f"{out / 'features'} in it saves extracting the photos again."
        )
    try:
        lock = FileLock(out / ".fit.lock", blocking=False).acquire()
    except Timeout as error:
        raise UniterError(f"Another fit is using {out}. Wait, or give another --out.") from error
    with lock:
        if record != request:
            (out / CONFIG).unlink(missing_ok=True)
            write_json(out / RECORD, request)
        yield


def _open_detector(
    store: Path, detector: Detector | str | None, weights: Path | str | None, config: FinetuneConfig
) -> Detector:
    """Return the detector, which makes soft labels only for a store that has them already."""
    if not isinstance(detector, Detector):
        options: dict[str, Any] = {"weights": weights} if weights else {}
        detector = choose_detector(store, detector, **options)
    if config.probe and config.task_class().ranks_pairs and not text_tower_of(detector.identity):
        raise UniterError("Captions start from SigLIP. Leave out --detector, or set probe=null.")
    has_labels = (store / MANIFEST).exists() and Manifest.read(store).num_classes
    return detector if has_labels else detector.without_soft_labels()
