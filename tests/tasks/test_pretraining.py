"""The loader's fixed-shape packs and the pruned, compiled encoder, against the padded call."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from uniter.batch import tensors_of
from uniter.data.packing import Sharding, Targets
from uniter.objectives import OBJECTIVES as TABLE
from uniter.train.config import PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.pretrain import build_pretraining

OBJECTIVES = ["mlm", "mrfr", "mrc", "mrc_kl", "itm"]


def build(small_config, *overrides):
    config = load_config(PretrainConfig, small_config, ["output=unused", *overrides])
    model, _, task = build_pretraining(config, World("fp32"))
    return model, task


def padded_call(source, pairs, batch):
    """The public call's arguments, read from the store one image at a time."""
    corpus, sequences = source.corpus, batch.sequences

    def pad(parts, fill=0):
        return pad_sequence([torch.tensor(np.array(p)) for p in parts], True, fill)

    regions = [corpus.store.stores[0][image] for image in corpus.images[pairs.shown, 0]]
    texts = np.split(sequences.input_ids, sequences.text_lengths.cumsum()[:-1])
    call = {
        "input_ids": pad(texts),
        "attention_mask": pad(np.ones(len(text)) for text in texts),
        "region_features": pad(image.features for image in regions).float(),
        "region_boxes": pad(image.boxes for image in regions),
        "region_mask": pad(np.ones(len(image.boxes)) for image in regions),
    }
    if source.name == "itm":
        return call | {
            "itm_labels": torch.tensor(
                corpus.images[pairs.shown, 0] == corpus.images[pairs.examples, 0]
            )
        }
    if source.name == "mlm":
        chosen = np.isin(np.arange(sequences.lengths.sum()), batch.rows)
        chosen = np.split(chosen, sequences.lengths.cumsum()[:-1])
        true = [corpus.text(example).input_ids for example in pairs.examples[:, None]]
        labels = (np.where(c[: len(t)], t, -100) for c, t in zip(chosen, true, strict=True))
        return call | {"labels": pad(labels, -100)}
    return call | {
        "masked_regions": pad(
            np.split(sequences.masked_regions, sequences.region_counts.cumsum()[:-1])
        ),
        "soft_labels": pad(image.soft_labels for image in regions),
    }


def with_gradients(losses, model):
    gradients = torch.autograd.grad(
        sum(losses.values()), list(model.parameters()), materialize_grads=True
    )
    return losses, gradients


def step_losses(model, step):
    packs = [model.pack_losses(pack) for pack in step.packs]
    return {name: sum(pack[name] for pack in packs) / step.targets[name] for name in step.weights}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_packs_give_the_padded_calls_losses_and_gradients(small_config, objective):
    model, task = build(small_config, "tokens_per_pack=100")
    [source] = (source for source in task.sources if source.name == objective)
    pairs = source.stream.step(0, 11)
    batch = source.global_batch(pairs, 0)
    step = source.packer.load(batch)
    assert len(step.packs) > 1
    losses = model(**padded_call(source, pairs, batch)).losses
    torch.testing.assert_close(
        with_gradients(step_losses(model, step), model),
        with_gradients({name: losses[name] for name in step.weights}, model),
    )


@pytest.mark.slow
def test_compiled_blocks_match_eager_ones_and_compile_once(small_config):
    torch.compiler.reset()
    model, task = build(small_config)
    compiled = copy.deepcopy(model)
    compiled.uniter.encoder.compile_blocks()
    for number in range(12):
        step = task.step(number)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            actual = with_gradients(step_losses(compiled, step), compiled)
        torch.testing.assert_close(actual, with_gradients(step_losses(model, step), model))


def test_shapes_are_fixed_and_packs_are_full(small_config):
    _, task = build(small_config, "examples_per_step=400", "steps=100")
    shapes, tokens, rows = {}, 0, 0
    for step in map(task.step, range(100)):
        for pack in step.packs:
            sizes = [tensor.shape for tensor in tensors_of(pack)]
            assert shapes.setdefault(tuple(step.weights), sizes) == sizes
            rows += pack.batch.layout.capacity.tokens
        tokens += step.tokens
    assert len(shapes) == 5
    assert len({tuple(source.packer.limit[[0, 3]]) for source in task.sources}) == 1
    assert tokens / rows > 0.97


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_ranks_divide_the_same_step(small_config, ranks):
    def contents(packs):
        batches = [pack.batch for pack in packs]
        ids = torch.cat([b.input_ids[: b.layout.text_lengths.sum()] for b in batches])
        masked = torch.cat([b.region_features[b.masked_regions] for b in batches])
        targets = [next(iter(pack.targets.values())) for pack in packs]
        return ids, masked, torch.cat([target.labels[target.real] for target in targets])

    _, task = build(small_config)
    for number in range(12):
        whole, parts = task.step(number), []
        for rank in range(ranks):
            divided = copy.copy(task)
            divided.sources = [copy.copy(source) for source in task.sources]
            for source in divided.sources:
                source.packer = replace(source.packer, sharding=Sharding(rank, ranks, 60))
            parts.append(divided.step(number).packs)
        assert len({len(packs) for packs in parts}) == 1
        joined = [pack for packs in parts for pack in packs]
        torch.testing.assert_close(contents(joined), contents(whole.packs), rtol=0, atol=0)


def test_data_sets_and_objectives_are_mixed_by_weight(small_config, small_data):
    second = (
        f"{{examples: {small_data}/examples, features: {small_data}/features, mix: {{itm: 5}}}}"
    )
    _, task = build(small_config, f"data.second={second}", "steps=500", "examples_per_step=8")
    steps = [task.step(number) for number in range(500)]
    theirs = [step for step in steps if step.source == "second"]
    assert len(theirs) / 500 == pytest.approx(0.5, abs=0.06)
    assert all(step.weights == {"itm": 1, "wra": 0.1} for step in theirs)
    targets = [pack.targets["itm"] for step in theirs for pack in step.packs]
    matches = torch.cat([target.labels[target.real] for target in targets])
    assert matches.float().mean().item() == pytest.approx(0.5, abs=0.04)


def test_mrfr_is_correct_when_nearest_to_its_own_region(small_config):
    _, task = build(small_config)
    source = task.sources[1]
    [pack] = source.packer.load(source.global_batch(source.stream.step(0, 11), 0)).packs
    target, features = pack.targets["mrfr"], pack.batch.region_features.float()
    rows, labels = target.rows[target.real], target.labels[target.real].float()

    def correct(predictions, rows):
        return TABLE["mrfr"].outcomes(predictions, Targets(rows, None, None), pack.batch)

    assert correct(labels, rows).all()

    layout = pack.batch.layout
    first, second = layout.text_lengths[0] + torch.arange(2)
    wrong = correct(features[[1, 1]], torch.stack([first, second]))
    assert wrong.tolist() == [False, True]


def test_wra_accuracy_counts_ordered_pairs():
    distances, matches = np.array([0.1, 0.6, 0.5, 0.9, 0.6]), np.array([1, 1, 0, 0, 0])
    assert TABLE["wra"].accuracy(np.stack([distances, matches], axis=1)) == pytest.approx(4 / 6)
