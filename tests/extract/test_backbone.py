"""Each library's own model, with its own preprocessing, is the oracle."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from uniter.errors import UniterError
from uniter.extract import BoxRule, build_detector
from uniter.extract.detectors import choose_detector, rebuild_detector

VIT = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = {"image_size": 48, "patch_size": 8}
STATISTICS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.2, 0.4]}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 3}


def check_regions(detector, image, whole, patches):
    """`patches` is [36, width], in reading order."""
    (regions,) = detector([detector.resize(image)], BoxRule())
    cells = patches.reshape(3, 2, 3, 2, -1).mean((1, 3)).flatten(0, 1)
    np.testing.assert_allclose(regions.features, torch.vstack([whole, cells]), atol=1e-4)
    assert regions.soft_labels is None


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("vit", VIT | PATCHES),
        ("dinov2_with_registers", VIT | PATCHES),
        ("clip", {"vision_config": VIT | PATCHES, "text_config": VIT}),
        ("swin", SWIN | {"image_size": 48}),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1]}),
    ],
)
@torch.no_grad()
def test_models_of_transformers(model_type, fields, picture, tmp_path, fp32):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessorPil(size={"height": 48, "width": 48}, **STATISTICS)
    processor.save_pretrained(tmp_path)
    image = picture(0, (70, 50))
    tower = model.vision_model if model_type == "clip" else model.base_model
    [states] = tower(**processor(image, return_tensors="pt")).last_hidden_state
    states = states.flatten(1).T if model_type == "resnet" else states
    whole = states[0] if len(states) > 36 else states.mean(0)

    identity = choose_detector(tmp_path, describer=tmp_path, runtime=fp32).identity
    check_regions(rebuild_detector(identity, tmp_path, fp32), image, whole, states[-36:])


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("test_efficientnet", 192, {}),  # Its activations are inside its norms.
        ("test_vit", 96, {"depth": 1}),
        ("swin_tiny_patch4_window7_224", 48, SWIN | {"img_size": 48}),  # Its channels are last.
    ],
)
@torch.no_grad()
def test_models_of_timm(name, size, options, picture, tmp_path, fp32):
    model = timm.create_model(name, **options).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_args=options, safe_serialization=True)
    if name == "test_vit":
        model.set_input_size((size, size))
    image, settings = picture(0, (70, 50)), model.pretrained_cfg
    pixels = to_tensor(image.resize((size, size), Image.Resampling.BILINEAR))
    states = model.forward_features(normalize(pixels, settings["mean"], settings["std"])[None])
    whole = model.forward_head(states, pre_logits=True)
    patches = states[0].flatten(1).T if "efficient" in name else states.flatten(0, -2)[-36:]

    detector = build_detector("backbone", weights=tmp_path, image_size=size, runtime=fp32)
    check_regions(detector, image, whole, patches)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "bert"}, "type 'bert', which is no image backbone"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "type 'mine'"),
        ({"architecture": "mine"}, "has no architecture 'mine'"),
        ({"num_hidden_layers": 1}, "missing, unexpected or of another shape"),
        ({"num_hidden_layers": 3}, "missing, unexpected or of another shape"),
        ({"intermediate_size": 9}, "missing, unexpected or of another shape"),
    ],
)
def test_other_models_are_refused(changes, problem, tmp_path):
    config = transformers.ViTConfig(**VIT, **PATCHES)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | changes))
    with pytest.raises(UniterError, match=problem):
        build_detector("backbone", weights=tmp_path)


def test_a_folder_needs_safetensors_and_is_warned_of_without_a_processor(tmp_path, caplog):
    transformers.ViTModel(transformers.ViTConfig(**VIT, **PATCHES)).save_pretrained(tmp_path)
    assert build_detector("backbone", weights=tmp_path).image_size == 48
    assert "has no image processor" in caplog.text
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UniterError, match=r"no weights at .*model\.safetensors"):
        build_detector("backbone", weights=tmp_path)
