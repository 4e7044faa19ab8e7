"""Ways to fuse modalities. Each is an `nn.Module` that works alone or inside a task's head."""

from uniter.fusion import mixtures, mldl, mro, simple, tensor
from uniter.fusion.base import DecisionFusion, FeatureFusion, Fusion, Input, Padded
from uniter.fusion.registry import FUSIONS, build_fusion

__all__ = [
    "FUSIONS",
    "DecisionFusion",
    "FeatureFusion",
    "Fusion",
    "Input",
    "Padded",
    "build_fusion",
]

# The registry cannot import these itself, because `mro` uses it to build its branches.
FUSIONS.update(
    single=simple.Single,
    concat=simple.Concat,
    linear_sum=simple.LinearSum,
    gmu=simple.GatedMultimodalUnit,
    tfn=tensor.TensorFusion,
    lmf=tensor.LowRankFusion,
    mldl=mldl.LabelDistributionFusion,
    mldl_early=mldl.EarlyLabelDistributionFusion,
    mldl_late=mldl.LateLabelDistributionFusion,
    average_probability=mixtures.AverageProbability,
    moe_tied=mixtures.TiedMixtureOfExperts,
    moe_untied=mixtures.UntiedMixtureOfExperts,
    joint=mro.JointTraining,
    mro=mro.ResidualOptimisation,
    smro=mro.SequentialResidualOptimisation,
)
