"""What holds for every detector."""

import numpy as np
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from uniter.cli.main import main
from uniter.errors import UniterError
from uniter.extract import BoxRule, build_detector
from uniter.extract.detectors import DETECTORS, rebuild_detector

# On a GPU, each of these waits for all the work before it.
WAITING = {"cpu", "tolist", "item", "nonzero", "new_tensor", "__bool__", "__int__", "__float__"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in WAITING:
            self.calls.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.fixture
def dino(tmp_path, fp32):
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    return build_detector("dino", weights=tmp_path, image_size=42, runtime=fp32)


@pytest.fixture
def detr(detr_weights, fp32):
    return build_detector("detr", weights=detr_weights, image_size=64, runtime=fp32)


@pytest.mark.parametrize(
    ("name", "counting"), [("grid", []), ("dino", []), ("siglip", []), ("detr", ["tolist"])]
)
def test_a_batch_leaves_the_device_in_one_transfer(name, counting, picture, request):
    detector = request.getfixturevalue(name)
    images = [detector.resize(picture(seed)) for seed in range(3)]
    detector(images, BoxRule())  # SigLIP embeds its classes on first use
    with Waits() as detecting:
        detected = detector(images, BoxRule())
    with Waits() as describing:
        described = detector(images, [regions.boxes[:n] for n, regions in enumerate(detected, 1)])
    assert (detecting.calls, describing.calls) == ([*counting, "cpu"], ["cpu"])
    for count, (regions, again) in enumerate(zip(detected, described, strict=True), 1):
        np.testing.assert_allclose(again.features, regions.features[:count], atol=1e-5)


@pytest.mark.parametrize("name", DETECTORS)
def test_an_absurd_image_size_is_refused_before_anything_loads(name, photos, capsys, fp32):
    command = f"extract {photos} --out {photos.parent}/out --detector {name} --weights absent.pth"
    command += " --config absent.yaml" * (name == "detectron2")
    assert main([*command.split(), "--image-size", "20000"]) == 1
    assert capsys.readouterr().err == (
        "uniter: The image size 20000 is too large. Give a short side of 32 to 4096 pixels.\n"
    )
    with pytest.raises(UniterError, match="4096, and is 20000"):
        rebuild_detector({"name": name, "weights": "a/b", "image_size": 20000}, None, fp32)


def test_a_batch_that_does_not_fit_in_memory_is_explained(grid, picture, monkeypatch):
    monkeypatch.setattr(grid, "backbone", lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UniterError, match=r"memory for a batch of 2 at 64x64 .* --batch-size"):
        grid([grid.resize(picture(0))] * 2, BoxRule())
