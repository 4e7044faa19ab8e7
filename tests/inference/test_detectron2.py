"""A saved model rebuilds a detector that runs in the child process."""

import json

import pytest

from tests.extract.conftest import oracle, photos, picture  # noqa: F401
from uniter.cli.main import main
from uniter.importers import import_examples

pytestmark = pytest.mark.detectron2


def test_photos_are_scored_as_their_stored_features_are(trained, oracle, photos, capsys):  # noqa: F811
    features, examples, table = (photos.parent / name for name in ("store", "examples", "a.csv"))
    weights = f"--weights {oracle}/FPN.pth"

    def run(command):
        capsys.readouterr()
        assert main(command.split()) == 0
        return capsys.readouterr().out

    detector = f"--detector detectron2 --config {oracle}/FPN.yaml {weights}"
    run(f"extract {photos} --out {features} {detector}")
    rows = [f"{number}.png,cat{' dog' * number},train\n" for number in range(7)]
    table.write_text("image,caption,split\n" + "".join(rows))
    import_examples("captions", table, examples)
    model = trained("retrieval", f"data.examples={examples}", f"data.features={features}")

    predict = f"predict {model} --text cat --json --image"
    (stored,) = json.loads(run(f"{predict} 1.png --features {features}"))
    (detected,) = json.loads(run(f"{predict} {photos}/1.png {weights}"))
    assert detected == pytest.approx(stored, abs=1e-4)

    search = f"search {model} --text cat --json --top 7 --images"
    stored, detected = (
        {hit["image"]: hit["score"] for hit in json.loads(run(f"{search} {source}"))["hits"]}
        for source in (features, f"{photos} {weights}")
    )
    assert len(stored) == 7
    assert detected == pytest.approx(stored, abs=1e-4)
