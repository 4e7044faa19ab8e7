import io
import subprocess
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet50

from uniter.extract import Runtime, build_detector
from uniter.extract.detectors.child_process import find_python


@pytest.fixture(scope="session")
def fp32():
    return Runtime("cpu", "fp32")


@pytest.fixture(scope="session")
def picture():
    def draw(seed, size=(64, 64)):
        patches = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
        return Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)

    return draw


@pytest.fixture(scope="session")
def encode():
    def encode(image, format="PNG", **options):
        file = io.BytesIO()
        image.save(file, format, **options)
        return file.getvalue()

    return encode


@pytest.fixture
def photos(tmp_path, picture):
    """A folder of seven pictures in two shapes."""
    folder = tmp_path / "photos"
    folder.mkdir()
    for number in range(7):
        picture(number, (80, 40) if number % 3 else (50, 50)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet.safetensors"
    save_file(resnet50(zero_init_residual=True).state_dict(), path)
    return path


@pytest.fixture(scope="session")
def grid(resnet_weights, fp32):
    return build_detector("grid", weights=resnet_weights, image_size=64, runtime=fp32)


@pytest.fixture(scope="session")
def save_text_model(tmp_path_factory):
    """Save a model with a tokenizer that knows the lower-case letters."""

    def save(model):
        folder = tmp_path_factory.mktemp("model")
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ascii_lowercase]
        pieces += [f"##{letter}" for letter in ascii_lowercase]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
        model.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def siglip_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 57},
        vision_config=sizes | {"image_size": 48, "patch_size": 8},
    )
    model = transformers.SiglipModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # or every bias would be 0
    return model


@pytest.fixture(scope="session")
def siglip_weights(siglip_model, save_text_model):
    return save_text_model(siglip_model)


@pytest.fixture(scope="session")
def siglip(siglip_weights, fp32):
    return build_detector("siglip", weights=siglip_weights, runtime=fp32)


@pytest.fixture(scope="session")
def detr_weights(tmp_path_factory):
    torch.manual_seed(0)
    backbone = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_features": ["stage4"]}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 12}
    config = transformers.DetrConfig.from_dict(
        sizes | {"backbone_config": {"model_type": "resnet", **backbone}}
    )
    folder = tmp_path_factory.mktemp("detr")
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def oracle(tmp_path_factory, picture):
    """The folder that detectron2_oracle.py writes."""
    folder = tmp_path_factory.mktemp("oracle")
    picture(0, (140, 96)).save(folder / "image.png")
    script = Path(__file__).with_name("detectron2_oracle.py")
    subprocess.run([find_python(), "-I", script, folder], check=True)
    return folder


@pytest.fixture(scope="session")
def c4(oracle, fp32):
    files = {"config": oracle / "C4.yaml", "weights": oracle / "C4.pth"}
    return build_detector("detectron2", **files, runtime=fp32)
