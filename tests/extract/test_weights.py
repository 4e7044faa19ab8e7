import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from uniter.errors import UniterError
from uniter.extract.detectors.weights import identify, load_weights, read_weights

VALUES = torch.arange(6.0).view(2, 3)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_every_format_gives_its_tensors_and_notices_a_cut(tmp_path):
    save_file({"w": VALUES}, tmp_path / "a.safetensors")
    torch.save({"model": {"w": VALUES}, "iteration": 9}, tmp_path / "a.pth")
    zoo = {"model": {"w": VALUES.numpy()}, "__author__": "someone"}
    (tmp_path / "new.pkl").write_bytes(pickle.dumps(zoo, 5))
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(zoo, 2).replace(b"numpy._core", b"numpy.core"))
    for path in tmp_path.iterdir():
        assert np.array_equal(read_weights(path)["w"], VALUES)
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(UniterError, match=f"{path.name} is cut off"):
            read_weights(path)


def test_weights_cannot_run_code(tmp_path):
    content = {"model": {"w": Touch(tmp_path / "ran")}}
    torch.save(content, tmp_path / "a.pth")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
    for name in ("a.pth", "a.pkl"):
        with pytest.raises(UniterError, match="more than named tensors"):
            read_weights(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_file_is_known_by_its_content(tmp_path):
    for name, content in {"a.pth": b"1", "b.pth": b"1", "c.pth": b"2"}.items():
        (tmp_path / name).write_bytes(content)
    a, b, c = map(identify, sorted(tmp_path.iterdir()))
    assert a == b != c
    with pytest.raises(UniterError, match="Give its path"):
        identify(a)
    with pytest.raises(UniterError, match=r"no weights at models/absent\.pth"):
        identify("models/absent.pth")


@pytest.mark.parametrize(
    ("weights", "problem"),
    [
        ({"weight": VALUES}, "1 missing, such as bias"),
        ({"weight": VALUES, "bias": VALUES[:, 0], "x": VALUES}, "1 unexpected, such as x"),
        ({"weight": VALUES[0], "bias": VALUES[:, 0]}, "1 of another shape, such as weight"),
    ],
)
def test_every_tensor_is_accounted_for(weights, problem):
    with pytest.raises(UniterError, match=problem):
        load_weights(torch.nn.Linear(3, 2), weights, "a file")
