"""A run on generated data, as the benchmarks build it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from uniter.bench.generated import MIXES, generate
from uniter.bench.work import Kind
from uniter.files import write_json
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.tasks.finetuning.plan import FinetuningPlan
from uniter.train.config import FinetuneConfig, PretrainConfig, TrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.finetune import build_finetuning
from uniter.train.pretrain import build_pretraining

IMAGES = 2000
OBJECTIVES = {"itm": 2, "mlm": 2, "mrfr": 1, "mrc_kl": 1}
ENDLESS = 1_000_000


@dataclass(frozen=True)
class Options:
    """
    Attributes:
        lengths: one of `MIXES`.
        overrides: of the run's config, as `key=value`.
    """

    model: str = "base"
    lengths: str = "paper"
    repeats: int = 3
    overrides: Sequence[str] = ()
    profile: bool = False


@dataclass(frozen=True)
class Setup:
    """The model is still in float32 on the CPU."""

    config: TrainConfig
    world: World
    model: UniterPreTrainedModel
    task: Any
    kinds: list[Kind]


@contextmanager
def pretraining(options: Options) -> Iterator[Setup]:
    with _generated(options) as folder:
        data = {"generated": _data(folder) | {"mix": OBJECTIVES}}
        config = _config(PretrainConfig, folder, options, data=data)
        world = World(config.precision, config.deepspeed)
        model, _, task = build_pretraining(config, world)
        kinds = [
            Kind(
                s.stream,
                partial(s.global_batch, number=0),
                s.packer,
                OBJECTIVES[s.name] * _cycles(),
            )
            for s in task.sources
        ]
        yield Setup(config, world, model, task, kinds)


@contextmanager
def finetuning(options: Options, name: str, **sizes: Any) -> Iterator[Setup]:
    with _generated(options, **sizes) as folder:
        task = {"name": name} | ({"min_answer_count": 1} if name == "vqa" else {})
        config = _config(FinetuneConfig, folder, options, data=_data(folder), task=task)
        world = World(config.precision, config.deepspeed)
        model, _, run = build_finetuning(config, world)
        yield Setup(config, world, model, run.train, [_finetuning_kind(run)])


def _finetuning_kind(run: FinetuningPlan) -> Kind:
    return Kind(
        run.stream,
        lambda pairs: run.train.global_batch(pairs.examples, run.rng(0)),
        run.packer,
        6 * _cycles(),
    )


def _cycles() -> int:
    """Of six steps each, in a pass."""
    return 8 if torch.cuda.is_available() else 2


@contextmanager
def _generated(options: Options, **sizes: Any) -> Iterator[Path]:
    text, regions = MIXES[options.lengths]
    words = UniterConfig.from_preset(options.model).vocab_size
    with TemporaryDirectory(prefix="uniter-bench-") as scratch:
        sizes = {"images": IMAGES, "vocab_size": words} | sizes
        generate(Path(scratch), text=text, regions=regions, **sizes)
        yield Path(scratch)


def _data(folder: Path) -> dict[str, Any]:
    return {name: str(folder / name) for name in ("examples", "features")} | {
        "validation_split": None
    }


def _config[Config: TrainConfig](
    schema: type[Config], folder: Path, options: Options, **fields: Any
) -> Config:
    model = {"preset": options.model, "from_scratch": True, "tokenizer": str(folder / "tokenizer")}
    fields |= {"output": str(folder / "run"), "model": model}
    fields |= {"steps": ENDLESS, "validate_every": 0, "save_every": 0}
    fields["examples_per_step"] = 400 if torch.cuda.is_available() else 40
    write_json(folder / "config.yaml", fields)
    return load_config(schema, folder / "config.yaml", options.overrides)
