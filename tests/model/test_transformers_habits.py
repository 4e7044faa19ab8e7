"""What people do with any transformers model."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_map
from transformers import AutoModel, BertConfig, BertModel

from tests.model.tiny import KINDS, WIDTH, inputs_for, tiny
from uniter import UniterConfig, UniterForClassification, UniterForPreTraining, UniterModel
from uniter.errors import UniterError

INPUTS = {
    "input_ids": torch.tensor([[1, 2, 3], [4, 5, 6]]),
    "region_features": torch.arange(16.0).view(2, 2, 4),
    "region_boxes": torch.zeros(2, 2, 4),
}


def small(model_class, **fields):
    torch.manual_seed(0)
    return model_class(UniterConfig.from_preset("tiny", vocab_size=9, feature_size=4, **fields))


def test_loading_options(tmp_path):
    small(UniterForPreTraining).bfloat16().save_pretrained(tmp_path, max_shard_size="300KB")
    assert AutoModel.from_pretrained(tmp_path, dtype="auto").dtype == torch.bfloat16
    model = UniterForClassification.from_pretrained(
        tmp_path, config=tmp_path, dtype=torch.float32, num_labels=5, device_map="cpu"
    )
    [logits] = model(**INPUTS, return_dict=False)
    assert (logits.shape, model.dtype) == ((2, 5), torch.float32)


def test_paths_that_are_not_models(tmp_path):
    small(UniterForPreTraining).save_pretrained(tmp_path)
    with pytest.raises(UniterError, match="Give its folder"):
        UniterForPreTraining.from_pretrained(tmp_path / "model.safetensors")
    with pytest.raises(UniterError, match="does not exist"):
        UniterForPreTraining.from_pretrained("runs/typo/model")


def test_more_words():
    model = small(UniterForPreTraining)
    model.resize_token_embeddings(12, mean_resizing=False)
    assert model(**INPUTS, labels=INPUTS["input_ids"] + 5).logits["mlm"].shape == (6, 12)


def test_one_label_means_regression_and_many_hot_labels_must_be_declared():
    out = small(UniterForClassification, num_labels=1)(**INPUTS, labels=torch.tensor([3.0, 5]))
    torch.testing.assert_close(out.loss, (out.logits[:, 0] - torch.tensor([3, 5])).square().mean())
    with pytest.raises(UniterError, match="multi_label_classification"):
        small(UniterForClassification, num_labels=3)(**INPUTS, labels=torch.zeros(2, 3))


LAYERS = {"output_attentions": True, "output_hidden_states": True}


@pytest.mark.parametrize("kind", KINDS)
def test_layer_outputs_and_embeddings_change_nothing_else(kind):
    model = tiny(kind)
    parameters = inspect.signature(model.forward).parameters.values()
    assert all(p.annotation is not p.empty and p.default is None for p in parameters)
    inputs = inputs_for(model)
    plain, full = model(**inputs), model(**inputs, **LAYERS)
    torch.testing.assert_close({key: full[key] for key in plain}, dict(plain))
    torch.testing.assert_close(model(**inputs, **LAYERS, return_dict=False), full.to_tuple())
    assert plain.attentions is plain.hidden_states is None
    if not model.config.has_encoder:
        return
    assert [states.shape for states in full.hidden_states] == [(4, 8, 16)] * 3
    assert [weights.shape for weights in full[-1]] == [(4, 2, 8, 8)] * 2

    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    if kind == "probe":
        with pytest.raises(UniterError, match="Give it input_ids"):
            model(**inputs)
    else:
        torch.testing.assert_close(dict(model(**inputs)), dict(plain))


def test_attentions_and_hidden_states_are_those_of_berts_layers(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = BertConfig(vocab_size=30, num_hidden_layers=2, initializer_range=0.3, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    bert = BertModel.from_pretrained(tmp_path, attn_implementation="eager")
    model = UniterModel.from_pretrained(tmp_path, feature_size=WIDTH, type_vocab_size=2, **LAYERS)
    inputs = inputs_for(model) | {"region_type_ids": None}
    ours = model(**inputs)

    mask = torch.cat([inputs["attention_mask"], inputs["region_mask"]], dim=1)
    bert.embeddings.register_forward_hook(lambda *_: ours.hidden_states[0])
    theirs = bert(torch.zeros_like(mask), mask, **LAYERS)
    states = [layer * mask[..., None] for layer in theirs.hidden_states]
    weights = [layer * mask[:, None, :, None] for layer in theirs.attentions]
    torch.testing.assert_close(list(ours.hidden_states), states)
    torch.testing.assert_close(list(ours.attentions), weights)
    torch.testing.assert_close(ours.last_hidden_state, states[-1])
    torch.testing.assert_close(ours.pooler_output, theirs.pooler_output)

    model.save_pretrained(tmp_path / "ours")
    assert AutoModel.from_pretrained(tmp_path / "ours")(**inputs).hidden_states
    assert AutoModel.from_pretrained(tmp_path / "ours", **LAYERS)(**inputs).attentions
    assert model(**inputs, output_attentions=False).attentions is None


def test_layer_outputs_have_gradients_and_show_a_side_alone():
    model = tiny("classification")
    inputs = inputs_for(model)
    out = model(**inputs, **LAYERS)
    gradients = torch.autograd.grad(out.logits.sum(), [out.attentions[0], out.hidden_states[0]])
    assert all(gradient.any() for gradient in gradients)
    for side in ("input_ids",), ("region_features", "region_boxes"):
        alone = {name: inputs[name] for name in side}
        torch.testing.assert_close(model(**alone, **LAYERS).logits, model(**alone).logits)


def test_an_exported_model_takes_other_sizes():
    model = tiny("probe", num_hidden_layers=1)
    traced, other = inputs_for(model), inputs_for(model, rows=6, tokens=9, regions=7)
    shapes = tree_map(lambda t: dict.fromkeys(range(t.ndim), torch.export.Dim.AUTO), traced)
    exported = torch.export.export(model, (), traced, dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(**other).logits, model(**other).logits)
