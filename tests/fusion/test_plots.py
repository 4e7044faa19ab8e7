import numpy as np
from PIL import Image

from uniter.fusion.plots import MAX_LABELS, plot_interactions, plot_readings

NOT_A_FORMULA = r"$\nonsense{$"


def pixels(path):
    with Image.open(path, formats=["PNG"]) as image:
        return np.asarray(image)


def test_the_plot_of_interactions_shows_its_values(tmp_path):
    def plotted(score):
        scores = {"full": 0.8, "EMAP": score}
        plot_interactions(tmp_path / "new" / "plot.png", {"unimodal": 1}, scores, NOT_A_FORMULA)
        return pixels(tmp_path / "new" / "plot.png")

    assert (plotted(0.7) != plotted(-0.1)).any()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["plot.png"]


def test_any_labels_give_a_picture_of_bounded_size(tmp_path):
    labels = [NOT_A_FORMULA, "long\n" * 100, *map(str, range(3000))]
    table = np.linspace(0, 1, 2 * len(labels)).reshape(-1, 2)
    table[2] = np.nan
    plot_readings(tmp_path / "plot.png", table, labels, ["text", NOT_A_FORMULA])
    assert max(pixels(tmp_path / "plot.png").shape) < 50 * MAX_LABELS
