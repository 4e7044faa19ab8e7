import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from uniter import UniterForPreTraining, UniterModel
from uniter.errors import UniterError
from uniter.model.checkpoint import Checkpoint, model_files, read_fields
from uniter.tasks.entailment import UniterForNlvr2
from uniter.tasks.registry import trained_task
from uniter.tasks.vcr import UniterForVisualCommonsenseReasoning

SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
ROBERTA = {"type_vocab_size": 1, "layer_norm_eps": 1e-2, "intermediate_size": 24}
# Each has room for nine tokens, and settings far enough from our defaults to show if ignored.
SETTINGS = {
    "bert": {"max_position_embeddings": 9, "hidden_act": "relu", "intermediate_size": 24},
    "distilbert": {"max_position_embeddings": 9, "activation": "relu", "hidden_dim": 24},
    "roberta": ROBERTA | {"max_position_embeddings": 11},
    "xlm-roberta": ROBERTA | {"max_position_embeddings": 13, "pad_token_id": 3},
}
MASK = torch.arange(9) < torch.tensor([[9], [4]])
IDS = torch.arange(5, 23).view(2, 9)

every_kind = pytest.mark.parametrize("kind", SETTINGS)


def saved(folder, kind, model_class=AutoModelForMaskedLM, **settings):
    """Save a model of transformers in which no weight keeps its initial 0 or 1."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | SETTINGS[kind] | settings)
    model = model_class.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=0.5)
    model.save_pretrained(folder)
    return model


def assert_same_states(ours, theirs):
    expected = theirs.base_model(IDS, MASK).last_hidden_state
    torch.testing.assert_close(ours.base_model(IDS, MASK).text_states[MASK], expected[MASK])


@every_kind
def test_a_bare_encoder_gives_transformers_states(kind, tmp_path):
    theirs = saved(tmp_path, kind, AutoModel)
    ours = UniterModel.from_pretrained(tmp_path)
    assert_same_states(ours, theirs)
    if kind != "distilbert":
        torch.testing.assert_close(ours(IDS, MASK).pooler_output, theirs(IDS, MASK).pooler_output)
    assert ours.config.max_position_embeddings == 9
    assert read_fields(tmp_path)["max_position_embeddings"] == 9


@every_kind
@pytest.mark.parametrize("has_tied_copies", [False, True])
def test_the_mlm_head_is_carried_over_and_saved(kind, has_tied_copies, tmp_path, caplog):
    theirs = saved(tmp_path, kind)
    if has_tied_copies:
        (tmp_path / "model.safetensors").unlink()
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    UniterForPreTraining.from_pretrained(tmp_path).save_pretrained(tmp_path / "ours")
    assert "Unused" not in caplog.text
    ours = UniterForPreTraining.from_pretrained(tmp_path / "ours")
    logits = ours(IDS, MASK, labels=IDS.where(MASK, -100)).logits["mlm"]
    torch.testing.assert_close(logits, theirs(IDS, MASK).logits[MASK])


def test_a_head_with_another_activation_is_reported_as_unused(tmp_path, caplog):
    theirs = saved(tmp_path, "roberta", hidden_act="relu")
    assert_same_states(UniterForPreTraining.from_pretrained(tmp_path), theirs)
    assert "not in this model: lm_head" in caplog.text


def test_a_text_classifier_is_not_taken_for_a_finetuned_model(tmp_path):
    saved(tmp_path, "distilbert", AutoModelForSequenceClassification)
    assert trained_task(Checkpoint.read(tmp_path)) is None


@pytest.mark.parametrize("kind", ["distilbert", "roberta"])
@pytest.mark.parametrize(
    ("model_class", "types"),
    [(UniterForPreTraining, 2), (UniterForNlvr2, 3), (UniterForVisualCommonsenseReasoning, 4)],
)
def test_regions_and_tasks_get_their_token_types(kind, model_class, types, tmp_path):
    theirs = saved(tmp_path, kind)
    ours = model_class.from_pretrained(tmp_path)
    assert ours.uniter.embeddings.token_type_embeddings.num_embeddings == types
    assert_same_states(ours, theirs)


@pytest.mark.parametrize("read", [UniterModel.from_pretrained, model_files])
@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("mpnet", {}, "mpnet"),
        ("roberta-prelayernorm", {}, "roberta-prelayernorm"),
        ("roberta", {"is_decoder": True}, "roberta decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "bert with relative_key positions"),
    ],
)
def test_other_architectures_are_refused_by_name(read, kind, settings, name, tmp_path):
    AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    with pytest.raises(UniterError, match=f"architecture {name},.*RoBERTa"):
        read(str(tmp_path))
