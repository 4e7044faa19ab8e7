"""The speed of training, scoring and loading, each beside its baselines on the same examples."""

import copy
from collections import deque
from dataclasses import replace
from itertools import chain, count, cycle, islice, repeat
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertEncoder

from uniter.batch import Layout
from uniter.bench.timing import Stepper, compare_speeds, matmul_limit
from uniter.bench.workload import CyclicPlan, Options, PlannedStep, Run, generated_run, plan_pass
from uniter.data.packing import Step
from uniter.data.prefetch import prefetch
from uniter.data.store.format import finished_shards
from uniter.errors import UniterError
from uniter.loading.self_check import kernels_can_score
from uniter.model.config import UniterConfig
from uniter.model.encoder import encoder_of
from uniter.ops.attention import attention_path
from uniter.ops.devices import DTYPES, Precision
from uniter.tasks.retrieval_model import AllPairs
from uniter.tasks.task import Runner
from uniter.train.engine import build_engine
from uniter.train.evaluate import scoring_sharding
from uniter.train.fast_paths import FastPaths
from uniter.train.loop import take_steps
from uniter.train.output import Output

BASELINES = {"transformers": False, "transformers-compiled": True}  # whether each is compiled
BERT_FIELDS = [name for name in UniterConfig.__annotations__ if hasattr(BertConfig, name)]
LOADER_STEPS = 30
# Images to score, and captions of each. Captions must fill ten packs, or the baselines would pad
# far more than on a real split.
GPU_SIZES, CPU_SIZES = (16, 320), (2, 400)


def bench_pretrain(options: Options) -> dict[str, Any]:
    with generated_run(options) as run:
        return _compare_training(run)


def bench_vqa(options: Options) -> dict[str, Any]:
    with generated_run(options, {"name": "vqa", "min_answer_count": 1}) as run:
        return _compare_training(run)


def bench_zero(options: Options) -> dict[str, Any]:
    """Time pretraining under DeepSpeed, beside our plain engine."""
    with generated_run(options) as run:
        world = run.world
        if world.zero_stage is None or world.size > 1:
            raise UniterError("Start this as `deepspeed --num_gpus 1 --module uniter bench zero`.")
        _, steps = plan_pass(run)
        config = run.config.model_copy(update={"output": run.config.output.with_name("plain")})
        plain = run._replace(config=config, world=world.without_deepspeed())
        ours = {f"zero{world.zero_stage}": _train(run, steps)}
        result = _compare(run, ours, {"plain": _train(plain, steps)}, "tokens", len(steps))
        return result | _fast_paths(run)


def bench_retrieval(options: Options) -> dict[str, Any]:
    """Time the scoring of every caption with every image.

    The baselines too get captions sorted by length, and embeddings made once for all pairs.
    """
    images, captions = GPU_SIZES if torch.cuda.is_available() else CPU_SIZES
    sizes = {"images": images, "captions_per_image": captions}
    with generated_run(options, {"name": "retrieval"}, **sizes) as run:
        ours = {"uniter": _score(run, run.model)}
        world, fused = run.world, copy.deepcopy(run.model)
        if kernels_can_score(fused.config, world.device, world.dtype):
            encoder_of(fused).use_kernels()
            ours["uniter+kernels"] = _score(run, fused)
        baselines = {name: _score_baseline(run, compiled) for name, compiled in BASELINES.items()}
        attention = attention_path(world.device, world.dtype, run.model.config.head_size)
        return _compare(run, ours, baselines, "pairs", 1) | FastPaths(attention)._asdict()


def bench_loader(options: Options) -> dict[str, Any]:
    """Time how we plan, mask and pack steps, beside webdataset yielding images' bytes in order."""
    from webdataset import WebDataset

    overrides = ["examples_per_step=400", *options.overrides]
    with generated_run(options._replace(model="tiny", overrides=overrides)) as run:
        size, cpu = run.config.examples_per_step, torch.device("cpu")
        [[store]] = (data.features for data in run.config.data_by_name.values())
        shards = WebDataset(list(map(str, finished_shards(store))), shardshuffle=False)
        samples = chain.from_iterable(repeat(shards))

        def iterate() -> Stepper:
            while True:
                deque(islice(samples, size), maxlen=0)
                yield size

        ours = {"uniter": (step.examples for step in prefetch(run.plan.step, count(), cpu))}
        baselines = {"webdataset": iterate()}
        return compare_speeds(
            ours, baselines, "examples", LOADER_STEPS, options.repeats, cpu, options.profile
        )


def _compare(
    run: Run, ours: dict[str, Stepper], baselines: dict[str, Stepper], unit: str, steps: int
) -> dict[str, Any]:
    options, device = run.options, run.world.device
    result = compare_speeds(ours, baselines, unit, steps, options.repeats, device, options.profile)
    return result | {
        "model": options.model,
        "lengths": options.lengths,
        "precision": run.world.precision,
        "examples_per_step": run.config.examples_per_step,
    }


def _compare_training(run: Run) -> dict[str, Any]:
    world = run.world
    if world.size > 1:
        raise UniterError("This benchmark is of one device. Start it without a launcher.")
    bucketed, steps = plan_pass(run)
    batches = [step.load_whole(world.device) for step in bucketed]
    tokens = sum(batch.tokens for batch in batches)
    padded_tokens = sum(len(step.lengths) * step.lengths.max() for step in bucketed)

    # The baselines get whichever precision multiplies faster here.
    precisions: set[Precision] = {world.precision, "fp32"}
    limits = {
        name: matmul_limit(run.model.config, tokens // len(steps), world.device, DTYPES[name])
        for name in precisions
    }
    plain = run._replace(world=world.without_deepspeed(max(limits, key=limits.__getitem__)))
    baselines = {name: _train_baseline(plain, batches, on) for name, on in BASELINES.items()}
    result = _compare(run, {"uniter": _train(run, steps)}, baselines, "tokens", len(steps))
    result |= _fast_paths(run)
    limit, speeds = limits[world.precision], result["tokens_per_second"]
    return result | {
        "baseline_precision": plain.world.precision,
        "baseline_batch_fill": float(tokens / padded_tokens),
        "matmul_limit": limit,
        "share_of_matmul_limit": {name: speed / limit for name, speed in speeds.items()},
    }


def _fast_paths(run: Run) -> dict[str, Any]:
    record = Output(run.config).read_record()
    return {field: record[field] for field in FastPaths._fields}


def _train(run: Run, steps: list[PlannedStep]) -> Stepper:
    """Run the real loop, which writes its log and reads real shards while the clock runs."""
    model = copy.deepcopy(run.model)
    for step in take_steps(run.config, run.world, model, None, CyclicPlan(steps)):
        yield step.tokens


def _train_baseline(run: Run, batches: list[Step], compiled: bool) -> Stepper:
    model = with_padded_encoder(run.model)
    engine = build_engine(run.world, model, run.config.optimizer)
    if compiled:
        model.uniter.encoder.compile_blocks()
    for batch in cycle(batches):
        norm = engine.step(batch, run.config.optimizer.learning_rate).gradient_norm
        # An overflow skips the update, which would save time. In fp16 some are to be expected.
        if batch is batches[-1] and run.world.dtype != torch.float16 and not norm.isfinite():
            raise RuntimeError("A baseline's gradient is not finite.")
        yield batch.tokens


def _score(run: Run, model: nn.Module) -> Stepper:
    model = copy.deepcopy(model).to(run.world.device, run.world.dtype)
    yield from _score_all_pairs(run, run.world.runner(model))


def _score_baseline(run: Run, compiled: bool) -> Stepper:
    model = with_padded_encoder(run.model).to(run.world.device, run.world.dtype).eval()
    if compiled:
        model.uniter.encoder.compile_blocks()

    # Our runner's own call would turn compiling off.
    @torch.no_grad()
    def call(method: str, *arguments: Any) -> Any:
        return getattr(model, method)(*arguments)

    yield from _score_all_pairs(run, replace(run.world.runner(model), call=call))


def _score_all_pairs(run: Run, runner: Runner) -> Stepper:
    while True:
        yield AllPairs(run.plan.train.corpus, runner, scoring_sharding(run.world)).scores(None).size


def with_padded_encoder(model: Any) -> Any:
    """Return a copy with the baseline's encoder. Embeddings, heads and optimiser stay our code."""
    baseline = copy.deepcopy(model)
    baseline.uniter.encoder = PaddedEncoder(model.config)
    return baseline


class PaddedEncoder(nn.Module):
    """The baseline's encoder: transformers' `BertEncoder` with SDPA, on padded batches.

    It pads each batch only to its own longest sequence, with no gap between text and regions.
    """

    uses_kernels = is_compiled = False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        fields = {name: getattr(config, name) for name in BERT_FIELDS}
        self.bert = BertEncoder(BertConfig.from_dict(fields, attn_implementation="sdpa"))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=config.initializer_range)

    def forward(self, states: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
        """Encode packed states [tokens, width], and return those at `rows`, by default all."""
        positions = torch.arange(int(layout.segments.lengths.max()), device=states.device)
        mask = positions < (layout.text_lengths + layout.region_counts)[:, None]
        indices = (layout.starts[:, None] + positions) % len(states)
        padded = states.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        padded = self.bert(padded, attention_mask=mask[:, None, None]).last_hidden_state

        rows = torch.arange(len(states), device=states.device) if rows is None else rows
        sequence = torch.searchsorted(layout.starts, rows, right=True) - 1
        indices = sequence * len(positions) + rows - layout.starts[sequence]
        return padded.flatten(0, 1).index_select(0, indices)

    def compile_blocks(self) -> None:
        """Compile each layer, or on a GPU all as one graph, for the fewest launches."""
        self.is_compiled = True
        on_gpu = next(self.parameters()).is_cuda
        for module in [self.bert] if on_gpu else self.bert.layer:
            module.compile()
