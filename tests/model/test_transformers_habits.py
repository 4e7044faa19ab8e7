"""What people do with any transformers model."""

import pytest
import torch
from transformers import AutoModel, Trainer, TrainingArguments

from uniter import UniterConfig, UniterForClassification, UniterForPreTraining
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


def test_trainer(tmp_path):
    rows = [{name: values[i] for name, values in INPUTS.items()} | {"labels": i} for i in (0, 1)]
    model = small(UniterForClassification)
    arguments = TrainingArguments(
        tmp_path,
        max_steps=20,
        learning_rate=1e-3,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=rows).train()
    assert model.eval()(**INPUTS, labels=torch.tensor([0, 1])).loss < 0.1
