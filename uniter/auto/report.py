"""Sums up a finished run: its scores beside the baseline's, its curves and its worst mistakes."""

import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from uniter.extract.decode import decode_reduced
from uniter.extract.sources import SourceFile
from uniter.files import atomic, read_json
from uniter.inference.predictor import Predictor
from uniter.inference.report import LOG, read_curves, report
from uniter.train.checks.leaks import is_test_split
from uniter.train.config import FinetuneConfig
from uniter.train.evaluate import evaluate, open_evaluation

MAX_MISTAKES, THUMBNAIL_SIDE = 24, 320
BASELINE, MODEL = "simple baseline, held out", "model, held out"

# By row, then by metric.
Scores = dict[str, dict[str, float]]


class Mistake(NamedTuple):
    """A held-out example. For retrieval, the photo that its text finds follows its own."""

    severity: float
    photos: list[str]
    text: str
    expected: str
    predicted: str


def write_report(
    config: FinetuneConfig, predictor: Predictor, files: Mapping[str, SourceFile], choice: str
) -> str:
    """Write OUTPUT/report.html, with no script and no outside request. Return its gist as text."""
    out, data = config.output, (config.data.examples, config.data.features)
    opened = open_evaluation(out / "model", *data, config.data.validation_split or "val")
    step, task = read_json(out / "model" / "training.json")["step"], opened.task
    scores = _validation_scores(out / LOG, step)
    for split in filter(is_test_split, opened.data.splits):
        if test_scores := evaluate(out / "model", *data, split, out=out / "predictions" / split):
            scores[f"model, {split}"] = test_scores
    if task.ranks_pairs:
        runner = opened.world.runner(opened.model.to(opened.world.device, opened.world.dtype))
        mistakes = _missed_photos(task.for_validation(), runner)  # type: ignore[attr-defined]
    else:
        mistakes = _wrong_answers(task, predictor)
    by_photo = {mistake.photos[0]: mistake for mistake in sorted(mistakes) if mistake.severity}
    worst = sorted(by_photo.values(), reverse=True)[:MAX_MISTAKES]

    metrics = config.task_class().metrics
    steps = config.steps or read_json(out / "run.json")["steps"]  # counted from epochs
    verdict = f"The model has the weights of step {step:,} of {steps:,}."
    verdict += " No later step did better, so it is the baseline." * (step == 0)
    with TemporaryDirectory() as scratch:
        curves = _data_url(report([out], Path(scratch, "curves.png")).read_bytes(), "png")
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("report.html.jinja").render(
        name=out.name,
        facts=[choice, verdict],
        metrics=metrics,
        scores=scores,
        curves=curves,
        mistakes=worst,
        thumbnails={key: _thumbnail(files[key]) for mistake in worst for key in mistake.photos},
    )
    with atomic(out / "report.html") as scratch_file:
        scratch_file.write_text(page, "utf-8")
    lines = [f"{'':26}" + "".join(f"{metric:>13}" for metric in metrics)]
    lines += [f"{row:26}" + "".join(f"{s[m]:13.4f}" for m in metrics) for row, s in scores.items()]
    return "\n".join([*lines, verdict])


def _validation_scores(log: Path, step: int) -> Scores:
    """Return the logged scores of step 0, which is the baseline, and of the model's step."""
    scores: Scores = {BASELINE: {}, MODEL: {}}
    for curve in (curve for curve in read_curves(log) if curve.kind == "validation"):
        for row, number in (BASELINE, 0), (MODEL, step):
            for value in curve.values[curve.steps == number].tolist():
                scores[row][curve.name.partition("/")[2]] = value
    return {row: values for row, values in scores.items() if values}


def _wrong_answers(task: Any, predictor: Predictor) -> Iterator[Mistake]:
    """Rate a number by its error, a wrong label by its score, and a missed one of several as 1."""
    examples = task.corpus.rows.argsort()
    columns = (task.values(name, examples) for name in ("images", "text", task.label_column))
    for answers, photos, text, true in zip(predictor.predictions(task, 1), *columns, strict=True):
        if isinstance(true, float):
            value = answers[0]["value"]
            yield Mistake(abs(value - true), photos, text, f"{true:.6g}", f"{value:.6g}")
        elif true is not None:
            names = list(dict.fromkeys(true)) if isinstance(true, list) else [true]
            scores = {a.get("label", a.get("answer")): a["score"] for a in answers}
            keys = set(map(task.key, names))
            severity = sum(score for name, score in scores.items() if task.key(name) not in keys)
            severity += len(keys - set(map(task.key, scores))) * (task.label_column == "labels")
            predicted = ", ".join(f"{name} ({score:.2f})" for name, score in scores.items())
            yield Mistake(severity, photos, text, ", ".join(names), predicted)


def _missed_photos(task: Any, runner: Any) -> Iterator[Mistake]:
    """Rate a caption by the number of photos that it ranks above its own."""
    corpus, (scores, _) = task.corpus, task.rankings(runner)
    examples = np.arange(len(corpus))
    names = [name for [name] in task.values("images", corpus.first_examples)]
    ranks = (scores > scores[corpus.image_numbers, examples]).sum(0).tolist()
    columns = ranks, corpus.image_numbers, scores.argmax(0), task.values("text", examples)
    for rank, true, first, text in zip(*columns, strict=True):
        expected = f"{names[true]}, which it ranks {rank + 1} of {len(names)}"
        yield Mistake(rank, [names[true], names[first]], text, expected, names[first])


def _thumbnail(file: SourceFile) -> str:
    image = decode_reduced(file.read(), file.key).image
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(jpeg := io.BytesIO(), "jpeg", quality=80)
    return _data_url(jpeg.getvalue(), "jpeg")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
