"""The pretraining objectives by name. A program adds its own to `OBJECTIVES`."""

from uniter.data.packing import GlobalBatch
from uniter.objectives.base import Masking, Objective
from uniter.objectives.itc import ImageTextContrast
from uniter.objectives.itm import ImageTextMatching
from uniter.objectives.mlm import MaskedLanguageModelling
from uniter.objectives.mrm import FeatureRegression, RegionClassification, RegionClassificationKl
from uniter.objectives.wra import WordRegionAlignment

__all__ = ["OBJECTIVES", "GlobalBatch", "Masking", "Objective"]

OBJECTIVES: dict[str, Objective] = {
    "mlm": MaskedLanguageModelling(),
    "mrfr": FeatureRegression(),
    "mrc": RegionClassification(),
    "mrc_kl": RegionClassificationKl(),
    "itm": ImageTextMatching(),
    "wra": WordRegionAlignment(),
}
# Every pretrained model has the heads of these. It has another's once it has been trained on it.
PAPER_OBJECTIVES = tuple(OBJECTIVES)
OBJECTIVES["itc"] = ImageTextContrast()
