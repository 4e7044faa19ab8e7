import numpy as np
import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.extract import build_detector, decode_image, extract
from uniter.extract.detectors import rebuild_detector
from uniter.extract.detectors.base import standardize


def test_regions_are_the_cls_state_and_means_of_patches(photos, tmp_path, fp32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = Dinov2Model(Dinov2Config(**sizes, patch_size=14)).eval()
    network.save_pretrained(tmp_path / "dino")
    detector = build_detector("dino", weights=tmp_path / "dino", image_size=84, runtime=fp32)
    extract(photos, tmp_path / "out", detector)

    store = FeatureStore(tmp_path / "out")
    regions = store[store.keys.to_pylist().index("0.png")]
    pixels = detector.resize(decode_image((photos / "0.png").read_bytes())).pixels
    [states] = network(standardize(pixels.permute(2, 0, 1)[None].float()))[0].detach().numpy()
    cells = states[1:].reshape(3, 2, 3, 2, 16).mean((1, 3)).reshape(9, 16)
    np.testing.assert_allclose(regions.features, np.vstack([states[:1], cells]), atol=5e-3)
    assert regions.soft_labels is None


def test_a_model_cannot_name_a_strangers_weights(fp32):
    with pytest.raises(UniterError, match="only if you name them"):
        rebuild_detector({"name": "dino", "weights": "some/one", "image_size": 224}, None, fp32)
