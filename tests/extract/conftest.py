import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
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
