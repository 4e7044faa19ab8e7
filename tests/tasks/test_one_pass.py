"""Pretraining in one pass: its losses against the padded call's, its sampling and its runs."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tests.forks import finish, on_cpu
from tests.runs import assert_same_run, interrupted_copy, pretrain
from tests.tasks.test_pretraining import build, step_losses, with_gradients
from uniter.batch import starts_of, tensors_of
from uniter.data.packing import Targets
from uniter.errors import UniterError
from uniter.objectives import OBJECTIVES, GlobalBatch, Objective
from uniter.objectives.mlm import WordSampler
from uniter.tasks.one_pass import OnePassSettings, swap_images
from uniter.train.config import PAPER_MIX, PretrainConfig
from uniter.train.config_file import load_config
from uniter.train.engine import World
from uniter.train.evaluate import evaluate

ONE_PASS = "data.small.mix=null", "examples_per_step=12", "one_pass.group=4"
SAMPLED = "one_pass.sampled_words=30"
EVERYTHING = "one_pass.weights={mrfr: 1, mrc: 1, mrc_kl: 7, wra: 0.1}"


def split(values, lengths):
    return np.split(values, lengths.cumsum()[:-1])


def pad(parts, fill=0):
    return pad_sequence([torch.tensor(np.array(part)) for part in parts], True, fill)


def test_one_pass_gives_the_padded_calls_losses_and_gradients(small_config):
    model, plan = build(
        small_config,
        *ONE_PASS,
        EVERYTHING,
        "tokens_per_pack=170",
        "max_wordpieces=20",
        "masking.regions=0.6",
        "one_pass.region_sequences=0.5",
    )
    [source] = plan.sources

    def has_no_repeats(number):
        groups = source.global_batch(number).sequences.images.reshape(3, 4)
        return all(len(set(group)) == 4 for group in groups)

    number = next(filter(has_no_repeats, range(12)))
    batch, step = source.global_batch(number), plan.step(number)
    assert len(step.packs) > 1

    sequences, corpus = batch.sequences, source.corpus
    stored = [corpus.store.stores[0][image] for image in sequences.images[:, 0]]
    kept = split(sequences.kept, corpus.store.counts[sequences.images[:, 0]])
    regions = {
        name: pad(getattr(image, name)[keep] for image, keep in zip(stored, kept, strict=True))
        for name in ("features", "boxes", "soft_labels")
    }
    is_target = np.isin(sequences.rows[0], batch.others["mlm"].rows)
    labels = np.where(is_target, corpus.text(sequences.examples).input_ids, -100)
    true_images = corpus.images[sequences.examples, 0]
    is_word = pad(np.ones(length) for length in sequences.text_lengths)
    output = model(
        input_ids=pad(split(sequences.input_ids, sequences.text_lengths)),
        attention_mask=is_word,
        region_features=regions["features"].float(),
        region_boxes=regions["boxes"],
        region_mask=pad(np.ones(keep.sum()) for keep in kept),
        masked_regions=pad(split(sequences.masked_regions, sequences.region_counts)),
        soft_labels=regions["soft_labels"],
        labels=pad(split(labels, sequences.text_lengths), -100),
        itm_labels=torch.tensor(true_images == sequences.images[:, 0]),
        output_hidden_states=True,
    )

    sides = output.hidden_states[0].tensor_split([is_word.shape[1]], dim=1)
    texts, images = (F.normalize(side.sum(1)) for side in sides)
    contrasts = []
    for group in np.arange(12).reshape(3, 4):
        shown = sequences.images[group, 0]
        true = torch.tensor([shown.tolist().index(image) for image in true_images[group]])
        logits = texts[group] @ images[group].T / 0.07
        contrasts += [F.cross_entropy(logits, true), F.cross_entropy(logits.T, true.argsort())]
    expected = output.losses | {"itc": torch.stack(contrasts).mean()}
    assert min(step.targets.values()) > 1
    torch.testing.assert_close(
        with_gradients(step_losses(model, step), model),
        with_gradients(expected, model),
        rtol=1e-4,
        atol=1e-5,
    )


def test_masks_are_conditional_and_say_nothing_of_the_match(small_config):
    _, plan = build(small_config, *ONE_PASS[:1], "examples_per_step=64", EVERYTHING)
    [source], rows = plan.sources, []
    for batch in map(source.global_batch, range(60)):
        sequences, corpus = batch.sequences, source.corpus
        is_target = np.isin(sequences.rows[0], batch.others["mlm"].rows)
        is_changed = sequences.input_ids != corpus.text(sequences.examples).input_ids
        assert not (is_changed & ~is_target).any()
        words = np.add.reduceat(is_target, starts_of(sequences.text_lengths))
        regions = np.add.reduceat(sequences.masked_regions, starts_of(sequences.region_counts))
        assert ((words > 0) != (regions > 0)).all()
        stored = corpus.store.counts[sequences.images[:, 0]]
        assert (sequences.region_counts == -(-stored // 2)).all()
        shares = words / (sequences.text_lengths - 2)
        rows.append(np.c_[batch.others["itm"].labels, regions > 0, shares])
    is_match, has_masked_regions, shares = np.concatenate(rows).T
    assert is_match.mean() == pytest.approx(0.5, abs=0.03)
    for side in is_match == 0, is_match == 1:
        assert has_masked_regions[side].mean() == pytest.approx(0.25, abs=0.03)
        assert shares[side & (shares > 0)].mean() == pytest.approx(0.3, abs=0.015)


def test_every_step_of_the_default_has_one_shape(small_config):
    _, plan = build(small_config, *ONE_PASS[:1], "examples_per_step=400", "steps=40")
    steps = list(map(plan.step, range(40)))
    packs = [pack for step in steps for pack in step.packs]
    assert len({tuple(tensor.shape for tensor in tensors_of(pack)) for pack in packs}) == 1
    rows = sum(pack.batch.layout.capacity.tokens for pack in packs)
    assert sum(step.tokens for step in steps) / rows > 0.97
    assert {step.examples for step in steps} == {400}


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=12, max_size=12))
def test_images_are_swapped_within_groups_and_never_for_a_copy(examples):
    photos, swaps = map(np.array, zip(*examples, strict=True))
    shown = swap_images(photos, swaps, np.random.default_rng(0).gumbel(size=(2, 6, 6)))
    for group in np.arange(12).reshape(2, 6):
        assert sorted(shown[group]) == group.tolist()
        members = group[swaps[group]]
        commonest = np.bincount(photos[members]).max(initial=0)
        unavoidable = max(2 * commonest - len(members), 0)
        assert (photos[shown[members]] == photos[members]).sum() == unavoidable
    assert (shown == np.arange(12))[~swaps].all()


def test_a_copy_of_the_captions_photo_is_no_mismatch(small_config):
    _, plan = build(small_config, *ONE_PASS)
    [source] = plan.sources
    source.corpus.store.identities[:] = np.arange(len(source.corpus.store.counts)) % 2
    batches = list(map(source.global_batch, range(20)))
    shown = np.concatenate([batch.sequences.images[:, 0] for batch in batches])
    true = np.concatenate([source.corpus.images[b.sequences.examples, 0] for b in batches])
    is_match = np.concatenate([batch.others["itm"].labels for batch in batches])
    assert 0 < is_match.mean() < 1
    assert (is_match == (shown % 2 == true % 2)).all()


def test_hard_negatives_are_more_like_their_captions(small_config):
    options = "examples_per_step=64", "one_pass.kept_regions=1", "one_pass.hard_negatives=10"
    model, plan = build(small_config, *ONE_PASS[:1], *options, "one_pass.weights.mlm=0")

    def similarity(runner):
        [source] = plan.sources
        [pack] = source.packer.load(source.global_batch(0, runner)).packs
        vectors = OBJECTIVES["itc"].predict(
            model, model.uniter.embed(pack.batch), pack.batch.layout
        )
        itm = pack.targets["itm"]
        return vectors[itm.real & (itm.labels == 0)].prod(1).sum(1).mean()

    assert similarity(World("fp32").runner(model)) > similarity(None) + 0.01


def test_the_sampled_softmax_estimates_the_whole_one(small_config):
    model, plan = build(small_config, *ONE_PASS)
    mlm, size, corpus = OBJECTIVES["mlm"], model.config.vocab_size, plan.sources[0].corpus
    torch.nn.init.normal_(model.cls["predictions"].bias)
    states, labels = torch.randn(9, 32), torch.arange(20, 29)

    def loss(sample):
        shared = {name: torch.as_tensor(values) for name, values in sample.items()}
        return mlm.training_loss(model, states, Targets(None, labels, None, shared), None)

    everything = {"words": torch.arange(size), "log_chances": torch.zeros(size)}
    torch.testing.assert_close(
        with_gradients({"mlm": loss(everything).sum()}, model),
        with_gradients({"mlm": loss({}).sum()}, model),
    )
    sampler, rng = WordSampler(corpus, size, size // 3), np.random.default_rng(0)
    with torch.no_grad():
        estimates = torch.stack([loss(sampler.draw(rng)) for _ in range(500)])
        torch.testing.assert_close(estimates.exp().mean(0), loss({}).exp(), rtol=0.04, atol=0)


@on_cpu
@pytest.mark.parametrize(
    ("settings", "zero"),
    [((), "zero3"), ((EVERYTHING, "one_pass.hard_negatives=1"), "zero1")],
)
def test_a_run_resumes_exactly_and_is_the_same_on_two_ranks(small_config, tmp_path, settings, zero):
    settings = (*ONE_PASS, *settings, SAMPLED, "steps=4", "save_every=2")
    whole = tmp_path / "whole"
    assert pretrain(small_config, whole, *settings) == 0
    assert pretrain(small_config, interrupted_copy(whole, tmp_path / "cut", 2), *settings) == 0
    assert_same_run(tmp_path / "cut", whole, tolerance=0)
    ranks = finish(
        "pretrain", small_config, tmp_path / "two", *settings, f"deepspeed={zero}", ranks=2
    )
    assert_same_run(ranks, whole)


def test_a_run_from_when_the_papers_mix_was_the_default_resumes_with_it(small_config, tmp_path):
    settings = "steps=4", "save_every=2"
    assert pretrain(small_config, tmp_path / "whole", *settings, f"data.small.mix={PAPER_MIX}") == 0
    cut = interrupted_copy(tmp_path / "whole", tmp_path / "cut", 2)
    assert pretrain(small_config, cut, *settings, *ONE_PASS[::2]) == 1

    record = json.loads((cut / "run.json").read_text())
    for part in "config", "recipe":
        record[part] = {k: v for k, v in record[part].items() if not k.startswith(("one_", "mask"))}
    (cut / "run.json").write_text(json.dumps(record))
    assert pretrain(small_config, cut, *settings, "data.small.mix=null") == 0
    assert_same_run(cut, tmp_path / "whole", tolerance=0)
    assert pretrain(small_config, cut, *settings, "data.small.mix=null") == 0


def test_evaluate_scores_only_the_heads_that_some_run_trained(small_config, small_data, tmp_path):
    def scored(name, *settings, start=None):
        if start:
            settings += "model.from_scratch=false", f"model.checkpoint={tmp_path / start}/model"
        assert pretrain(small_config, tmp_path / name, *ONE_PASS, "steps=1", *settings) == 0
        data = small_data / "examples", small_data / "features"
        return {key.split("/")[1] for key in evaluate(tmp_path / name / "model", *data, "val")}

    default = {"mlm", "mlm_wrong_image", "itm", "wra"}
    assert scored("first") == default
    assert scored("second", "one_pass.weights.mrc=1", start="first") == default | {"mrc", "mrc_kl"}
    assert scored("third", start="second") == default | {"mrc", "mrc_kl"}
    assert scored("fourth", "model.new_projection=true", start="second") == default


def test_naming_a_mix_or_wras_weight_keeps_the_papers_recipe():
    def load(*overrides):
        return load_config(PretrainConfig, "one-pass-base", overrides)

    config = load("masking.regions=0.4", "one_pass.weights.mrfr=3")
    assert (config.masking.words, config.masking.regions) == (0.3, 0.4)
    assert config.one_pass.objectives == ["mlm", "mrfr", "itm", "itc"]
    for override in "wra_weight=0.1", "data.captions.mix.itm=2":
        config = load("one_pass=null", override)
        assert config.data["captions"].mix == PAPER_MIX
        assert (config.masking.words, config.wra_weight, config.one_pass) == (0.15, 0.1, None)
        with pytest.raises(UniterError, match="one_pass cannot go with a mix"):
            load(override)
    sizes = [OnePassSettings().group_size(step) for step in (2, 74, 400, 1536)]
    assert sizes == [2, 37, 25, 32]


def test_what_cannot_share_a_pass_is_refused(small_config, monkeypatch):
    class Reversed(Objective):
        head = None

        def make_targets(self, sequences, text, is_match, rng):
            return GlobalBatch.per_example(sequences.part(slice(0, 12)), is_match)

    monkeypatch.setitem(OBJECTIVES, "reversed", Reversed())
    with pytest.raises(UniterError, match=r"reversed changes the inputs .* Train it in a mix"):
        build(small_config, *ONE_PASS, "one_pass.weights.reversed=1")
    with pytest.raises(UniterError, match=r"A group of 4 examples .* one_pass\.group"):
        build(small_config, *ONE_PASS, "tokens_per_pack=100")
