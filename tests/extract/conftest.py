import io

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet50

from uniter.extract import Runtime, build_detector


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
