"""The CPU time of every command and public Python call, on a small and a large generated input."""

import io
import os
import resource
import runpy
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyarrow.csv import read_csv
from safetensors.torch import save_file
from torchvision.models import resnet50

from uniter.bench.generated import CAPTIONS_PER_IMAGE, generate, generate_photos
from uniter.bench.timing import describe_machine
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import Runtime
from uniter.files import write_json
from uniter.fusion import build_fusion
from uniter.importers import import_examples
from uniter.inference.explain import explain
from uniter.inference.predictor import Predictor
from uniter.inference.search import PhotoSearch
from uniter.metrics import vqa_accuracy
from uniter.model.config import UniterConfig
from uniter.model.uniter import UniterModel
from uniter.tasks.finetuning.predictions import write_csv
from uniter.train.checkpoints import Saver

# So small that what surrounds the model shows.
MODEL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMPORTS = ("import uniter", "from uniter import Predictor")
HAS_ONNX = bool(find_spec("onnxscript") and find_spec("onnxruntime"))
MIN_SECONDS = 0.2  # for which a Python call is repeated
ROWS_PER_IMAGE = 100  # of the table to import


class Size(NamedTuple):
    """The size of each input. `model` is a preset, for the calls whose time depends on it."""

    images: int
    held_out: int  # of the images
    photos: int
    steps: int
    batch: int
    words: int
    model: str

    @property
    def examples(self) -> int:
        return self.images * CAPTIONS_PER_IMAGE

    @property
    def album(self) -> int:
        """Return how many photos `fit` gets, which needs a few to train on and to hold out."""
        return max(self.photos, 12)

    @property
    def text(self) -> str:
        return " ".join(f"w{number}" for number in range(self.words))


SMALL = Size(images=4, held_out=2, photos=1, steps=2, batch=1, words=4, model="tiny")
LARGE = Size(images=1000, held_out=200, photos=50, steps=100, batch=256, words=60, model="base")


def bench_commands() -> dict[str, Any]:
    """Time each command and call on one thread. Only commands use a GPU, if there is one.

    A command's `small` and `large` are its work alone, with everything imported already. Its
    `start-up` is what a new process takes beyond that, on the small input.
    """
    cases: dict[str, dict[str, Any]] = defaultdict(dict)
    with workspace(SMALL):  # for the imports
        for _, _, line in command_lines(SMALL):
            run_here(line)
    for label, size in {"small": SMALL, "large": LARGE}.items():
        with workspace(size):
            for name, about, line in command_lines(size):
                cases[name] |= {f"{label} input": about, label: cpu_seconds(run_here, line)}
            for name, about, call in python_calls(size):
                cases[name] |= {f"{label} input": about, label: _mean_seconds(call)}
    with workspace(SMALL):
        for name, _, line in command_lines(SMALL):
            seconds = cpu_seconds(run_python, f"-m uniter {line}")
            cases[name]["start-up"] = seconds - cases[name]["small"]
        for statement in IMPORTS:
            cases[statement] = {"small input": "", "small": 0.0, "large input": "", "large": 0.0}
            cases[statement]["start-up"] = cpu_seconds(run_python, f"-c '{statement}'")
        return {"cases": cases} | describe_machine(Runtime().device)


def command_lines(size: Size) -> Iterator[tuple[str, str, str]]:
    """Yield each command's name, its input in words, and its arguments.

    Later commands read what earlier ones write.
    """
    detector = "--detector grid --weights resnet.safetensors"
    yield "--help", "", "--help"
    yield "import", f"{ROWS_PER_IMAGE * size.images:,} rows", "import vqa rows.csv --out imported"
    held = "import vqa held.parquet --out imported-bytes"
    yield "import, Parquet with photos", f"{ROWS_PER_IMAGE * size.images:,} rows", held
    yield "extract", f"{size.photos} photos", f"extract photos --out extracted {detector}"

    model = "model.preset=model.json model.from_scratch=true model.tokenizer=tokenizer"
    fit = f"album.csv --images album --out fitted {detector} {model} probe.sentence_encoder=null"
    yield "fit", f"{size.album} photos", f"fit {fit} steps={size.steps}"

    run, steps = f"run.yaml steps={size.steps}", f"{size.steps} steps"
    pretraining = f"{run} data.all.examples=examples data.all.features=features"
    finetuning = f"{run} data.examples=examples data.features=features"
    vqa = f"{finetuning} task.name=vqa task.min_answer_count=1"
    retrieval = f"{finetuning} task.name=retrieval task.contrastive=true"
    yield "check", f"{size.examples:,} examples", f"check {vqa} output=vqa"
    yield "pretrain", steps, f"pretrain {pretraining} output=pretrained"
    yield "finetune", steps, f"finetune {vqa} output=vqa"
    yield "finetune, contrastive", steps, f"finetune {retrieval} output=retrieval"

    split = "--examples examples --features features --split val"
    held_out = f"{size.held_out * CAPTIONS_PER_IMAGE:,} examples"
    yield "evaluate", held_out, f"evaluate vqa/model {split} --out scores"
    yield "evaluate, pretrained", held_out, f"evaluate pretrained/model {split}"

    text, words = f"--text '{size.text}'", f"{size.words} words"
    photo = f"--image photos/0.jpg {text} {detector} --allow-other-detector --num-boxes 10"
    table = "--table questions.csv --features features --out answers.jsonl"
    yield "predict, one photo", words, f"predict vqa/model {photo}"
    yield "predict, a table", f"{size.examples:,} rows", f"predict vqa/model {table}"
    if HAS_ONNX:
        yield "export", f"a model of {steps}", "export vqa/model --out onnx --int8"
        yield "predict, an export", f"{size.examples:,} rows", f"predict onnx {table}"
    pairs = "--table questions.csv --features features --out vectors.parquet"
    yield "embed", f"{size.examples:,} pairs", f"embed vqa/model {pairs}"
    yield "search", f"{size.images:,} images", f"search retrieval/model --images features {text}"
    yield "explain", words, f"explain vqa/model {photo} --out a.png --out a.html"
    yield "report", steps, "report pretrained vqa"

    fusions, count = "--fusions plain,gmu --seeds 1 --split val", min(size.images, 60)
    yield "compare", f"2 runs of {steps}", f"compare {vqa} output=both {fusions}"
    yield "analyse", f"{count} examples", f"analyse both/gmu/0/model {split} --count {count}"


def python_calls(size: Size) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Yield each call's name, its input in words, and the call. The commands must have run."""
    store = FeatureStore("features")
    stored, batch = f"{len(store):,} images", f"a batch of {size.batch}"
    yield "FeatureStore()", stored, lambda: FeatureStore("features")
    yield "store[row]", stored, lambda: [store[row] for row in range(len(store))]

    images, query = [store[row] for row in range(size.batch)], size.text
    texts = [f"w{number} w1 w2 w3 w4 w5 w6 w7 w8 w9" for number in range(size.batch)]
    examples = [{"image": image, "text": text} for image, text in zip(images, texts, strict=True)]
    load = partial(Predictor.from_pretrained, device="cpu")
    predictor, retriever = load("vqa/model"), load("retrieval/model")
    answers = f"{len(predictor.model.config.labels):,} answers"
    yield "Predictor.from_pretrained", answers, lambda: load("vqa/model")
    yield "UniterProcessor", batch, lambda: predictor.processor(images, texts)
    yield "Predictor", batch, lambda: predictor.batch(examples)
    if HAS_ONNX:
        exported = load("onnx")
        yield "Predictor.from_pretrained, an export", answers, lambda: load("onnx")
        yield "Predictor, an export", batch, lambda: exported.batch(examples)
    yield "Predictor.embed", batch, lambda: predictor.embed(images, texts)
    # pandas is no dependency of ours. Without it, Arrow's tables stand in.
    tables = [read_csv(f"{name}.csv") for name in ("rows", "questions")]
    rows, frame = (table.to_pandas() if find_spec("pandas") else table for table in tables)
    kind = type(frame).__name__
    yield f"import, a {kind}", f"{len(rows):,} rows", lambda: import_examples("vqa", rows, "frame")
    predict = partial(predictor.batch, frame, features="features")
    yield f"Predictor, a {kind}", f"{len(frame):,} rows", predict
    yield "explain()", f"{size.words} words", lambda: explain(predictor, images[0], query)
    search = PhotoSearch(retriever, "features")
    yield "PhotoSearch", stored, lambda: search(query)

    inputs, infer = predictor.processor(images, texts), torch.inference_mode()
    yield "forward, VQA", batch, infer(lambda: predictor.model(**inputs))
    yield "forward, contrastive", batch, infer(lambda: retriever.model(**inputs))
    new = UniterModel(UniterConfig.from_preset(size.model))
    Saver(new, None).write(Path("encoder"), new.state_dict())
    yield "from_pretrained", size.model, lambda: UniterModel.from_pretrained("encoder")
    encoder, one = UniterModel.from_pretrained("encoder"), predictor.processor(images[0], texts[0])
    yield "forward, one example", size.model, infer(lambda: encoder(**one))

    widths = [8 * size.batch] * 3
    fusion, vectors = build_fusion("lmf", widths, 32), [torch.randn(size.batch, w) for w in widths]
    yield "build_fusion", f"LMF, {widths[0]:,} wide", lambda: build_fusion("lmf", widths, 32)
    yield "fusion()", f"{batch}, {widths[0]:,} wide", infer(lambda: fusion(vectors))
    votes = [[f"{n % 50} dogs", "Two dogs.", *["a dog"] * 8] for n in range(size.examples)]
    questions = f"{len(votes):,} questions"
    yield "vqa_accuracy", questions, lambda: [vqa_accuracy("dog", vote) for vote in votes]


@contextmanager
def workspace(size: Size) -> Iterator[None]:
    """Enter a scratch folder that holds the inputs and a cache of its own, on one thread.

    Threads that wait for each other would count as work.
    """
    environment, threads = os.environ.copy(), torch.get_num_threads()
    with TemporaryDirectory(prefix="uniter-bench-") as scratch, chdir(scratch):
        try:
            os.environ.update(UNITER_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
            torch.set_num_threads(1)
            _write_inputs(Path(scratch), size)
            yield
        finally:
            os.environ.clear()
            os.environ.update(environment)
            torch.set_num_threads(threads)


def _write_inputs(folder: Path, size: Size) -> None:
    generate(folder, size.images, validation_images=size.held_out)
    generate_photos(folder / "photos", size.photos, [(640, 480)], quality=75)
    generate_photos(folder / "album", size.album, [(64, 64)], quality=75)
    labels = [
        (f"{n}.jpg", f"w{n}", f"a{n % 2}", "train" if n > 1 else "val") for n in range(size.album)
    ]
    write_csv(folder / "album.csv", [("image", "text", "label", "split"), *labels])
    save_file(resnet50(zero_init_residual=True).state_dict(), folder / "resnet.safetensors")
    for name, count in {"rows": ROWS_PER_IMAGE * size.images, "questions": size.examples}.items():
        rows = [
            (f"{n % size.images}.jpg", f"w{n % 97} w{n % 89}", f"a{n % 7}") for n in range(count)
        ]
        write_csv(folder / f"{name}.csv", [("image", "question", "answer"), *rows])
    # Bytes after a JPEG's end make each row's photo another file.
    photo, table = (folder / "album" / "0.jpg").read_bytes(), read_csv(folder / "rows.csv")
    photos = pa.array(photo + b"%d" % row for row in range(len(table)))
    pq.write_table(table.set_column(0, "image", photos), folder / "held.parquet")

    write_json(folder / "model.json", MODEL | {"intermediate_size": 64})
    model = {"preset": "model.json", "from_scratch": True, "tokenizer": "tokenizer"}
    run = {"examples_per_step": 8, "precision": "fp32", "compile": False, "log_every": 1}
    write_json(folder / "run.yaml", {"model": model, **run})


def run_here(line: str) -> None:
    """Run `uniter LINE` in this process."""
    argv, output = sys.argv, io.StringIO()
    sys.argv = ["uniter", *shlex.split(line)]
    try:
        with redirect_stdout(output), redirect_stderr(output):
            runpy.run_module("uniter", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise UniterError(f"{line} failed:\n{output.getvalue()}") from end
    finally:
        sys.argv = argv


def run_python(line: str) -> None:
    """Run `python LINE` in a new process."""
    process = subprocess.run([sys.executable, *shlex.split(line)], capture_output=True, text=True)
    if process.returncode:
        raise UniterError(f"{line} failed:\n{process.stderr}")


def cpu_seconds(run: Callable[[str], None], line: str) -> float:
    start = _cpu_clock()
    run(line)
    return _cpu_clock() - start


def _cpu_clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _mean_seconds(call: Callable[[], Any]) -> float:
    call()
    start, count = time.process_time(), 0
    while not count or time.process_time() - start < MIN_SECONDS:
        call()
        count += 1
    return (time.process_time() - start) / count
