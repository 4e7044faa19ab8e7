"""LoRA through PEFT, whose own outputs are what a reloaded adapter must give."""

import pytest
import torch
from transformers import AutoModel, BertConfig, BertModel, BertTokenizer

from tests.model.tiny import SOUND, WORDS, inputs_for, tiny
from uniter import Predictor, UniterForClassification, UniterProcessor
from uniter.data.store import Regions
from uniter.errors import UniterError
from uniter.files import read_json, write_json
from uniter.model.checkpoint import model_files

peft = pytest.importorskip("peft")


def trained(model, **settings):
    """Wrap the model, and move every weight that PEFT would train."""
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in wrapped.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return wrapped.eval()


@pytest.fixture
def base(tmp_path):
    tiny("pretraining", type_vocab_size=2).save_pretrained(folder := tmp_path / "base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(WORDS - 5))]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "fields", "settings"),
    [
        ("encoder", {}, {"task_type": "FEATURE_EXTRACTION", "use_rslora": True, "bias": "all"}),
        ("classification", {}, {"use_dora": True, "rank_pattern": {"qkv": 2}}),
        ("vqa", {}, {"task_type": "SEQ_CLS", "target_modules": "all-linear"}),
        ("vqa", {"fusion": {"name": "mldl_late", "vectors": SOUND}}, {"task_type": "SEQ_CLS"}),
        ("nlvr2", {}, {"task_type": "SEQ_CLS"}),
        ("vcr", {}, {}),
        ("retrieval", {}, {}),
    ],
)
def test_an_adapter_on_a_pretrained_model_reloads(base, tmp_path, kind, fields, settings):
    model_class, adapter = type(tiny(kind)), tmp_path / "adapter"
    wrapped = trained(model_class.from_pretrained(base, **fields), **settings)
    inputs = inputs_for(wrapped) | ({} if kind == "nlvr2" else {"region_type_ids": None})
    expected = wrapped(**inputs)[0]
    wrapped.save_pretrained(adapter)
    reloaded = [
        model_class.from_pretrained(adapter),
        peft.PeftModel.from_pretrained(model_class.from_pretrained(base, **fields), adapter),
    ]
    for model in reloaded:
        torch.testing.assert_close(model(**inputs)[0], expected, atol=1e-4, rtol=1e-4)
    with wrapped.disable_adapter():
        assert not torch.allclose(wrapped(**inputs)[0], expected, atol=1e-3)


@pytest.mark.parametrize("task_type", [None, "SEQ_CLS"])
def test_a_trained_head_trains_on_with_a_task_type_only(tmp_path, task_type):
    model = tiny("vqa")
    model.save_pretrained(tmp_path)
    wrapped = trained(type(model).from_pretrained(tmp_path), task_type=task_type)
    wrapped(**inputs_for(model), labels=torch.ones(4, 3)).loss.backward()
    moving = {name for name, p in wrapped.named_parameters() if p.grad is not None}
    others = {name for name in moving if "lora_" not in name}
    assert len(moving - others) == 2 * 4 * 2  # blocks, linear layers, matrices
    assert all("vqa_output" in name for name in others) and bool(others) == bool(task_type)


def test_the_fused_path_does_not_skip_an_adapter():
    wrapped = trained(tiny("classification"))
    inputs = inputs_for(wrapped)
    expected = wrapped(**inputs).logits
    for block in wrapped.uniter.encoder.layer:
        block.uses_kernels = True
    assert wrapped(**inputs).logits.equal(expected)


def test_predicting_from_an_adapter_with_a_new_head(base, tmp_path):
    tiny("vqa", task={"name": "vqa"}).save_pretrained(base)
    model = UniterForClassification.from_pretrained(base, id2label=dict(enumerate("abcd")))
    (wrapped := trained(model, task_type="SEQ_CLS")).save_pretrained(adapter := tmp_path / "lora")
    image = Regions(torch.rand(3, 6).numpy(), torch.rand(3, 4).numpy(), (9, 9))
    processor = UniterProcessor.from_pretrained(adapter)
    scores = wrapped(**processor(image, "1 2")).logits.softmax(1)
    expected = dict(zip("abcd", scores[0].tolist(), strict=True))
    loaded, in_memory = Predictor.from_pretrained(adapter, "cpu"), Predictor(wrapped, processor)
    for predictor in loaded, in_memory:
        answers = predictor(image, "1 2")
        assert {a["label"]: a["score"] for a in answers} == pytest.approx(expected, abs=1e-5)
    assert in_memory.embed(image, "1 2") == pytest.approx(loaded.embed(image, "1 2"), abs=1e-4)
    assert {base, adapter} == {file.parent for file in model_files(str(adapter))}


def test_an_adapter_that_transformers_added_keeps_its_new_head(base, tmp_path):
    model = UniterForClassification.from_pretrained(base, id2label=dict(enumerate("abcd")))
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "lora")
    predictor = Predictor.from_pretrained(tmp_path / "lora", "cpu")
    inputs = inputs_for(model) | {"region_type_ids": None}
    assert predictor.model.config.labels == list("abcd")
    expected = model.eval()(**inputs).logits
    torch.testing.assert_close(predictor.model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


def test_peft_treats_other_models_as_it_did(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    (wrapped := trained(BertModel(BertConfig(**sizes)))).save_pretrained(tmp_path)
    assert wrapped.peft_config["default"].target_modules == {"query", "value"}
    assert not (tmp_path / "config.json").exists()
    holder = torch.nn.Sequential(tiny("encoder"))
    holder.config = holder[0].config
    assert trained(holder, target_modules=["qkv"]).peft_config["default"].modules_to_save is None


def test_the_auto_class_keeps_an_adapter_that_has_no_config(base, tmp_path):
    (wrapped := trained(AutoModel.from_pretrained(base))).save_pretrained(tmp_path / "lora")
    (tmp_path / "lora" / "config.json").unlink()
    inputs = inputs_for(wrapped) | {"region_type_ids": None}
    actual = AutoModel.from_pretrained(tmp_path / "lora")(**inputs)
    torch.testing.assert_close(actual[0], wrapped(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert len(UniterProcessor.from_pretrained(tmp_path / "lora").tokenizer) == WORDS


def test_adapters_that_cannot_be_merged_are_refused(base, tmp_path):
    trained(AutoModel.from_pretrained(base)).save_pretrained(adapter := tmp_path / "lora")
    tiny("encoder", num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    settings = read_json(adapter / "adapter_config.json")
    for change, message in [
        ({"base_model_name_or_path": "runs/gone/model"}, "Correct base_model_name_or_path"),
        ({"base_model_name_or_path": str(adapter)}, "Correct base_model_name_or_path"),
        ({"base_model_name_or_path": str(tmp_path / "shallow")}, "does not fit"),
        ({"init_lora_weights": "pissa"}, "pissa.*merge_and_unload"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "plain LoRA only"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
    ]:
        write_json(adapter / "adapter_config.json", settings | change)
        with pytest.raises(UniterError, match=message):
            UniterForClassification.from_pretrained(adapter)
