import pytest
import torch
from torchvision.ops import nms

from uniter.errors import UniterError
from uniter.extract.box_rule import BoxRule, nms_confidences


def test_confidences_equal_those_of_one_nms_for_each_class():
    torch.manual_seed(0)
    corners = [torch.rand(count, 2) * 0.6 for count in (60, 1, 35)]
    boxes = [torch.cat([xy, xy + 0.1 + 0.3 * torch.rand_like(xy)], 1) for xy in corners]
    probabilities = [(3 * torch.randn(len(image), 7)).softmax(-1) for image in boxes]

    results = nms_confidences(boxes, probabilities)

    for image, classes, confidences in zip(boxes, probabilities, results, strict=True):
        expected = torch.zeros(len(image))
        for scores in classes.T:
            survivors = nms(image, scores.contiguous(), 0.3)
            expected[survivors] = expected[survivors].maximum(scores[survivors])
        assert torch.equal(confidences, expected)
    assert (results[0] < probabilities[0].amax(1)).any()


@pytest.mark.parametrize(
    ("rule", "confident", "kept"),
    [
        (BoxRule(), 3, 10),
        (BoxRule(), 42, 42),
        (BoxRule(), 150, 100),
        (BoxRule(36, 36), 3, 36),
        (BoxRule(36, 36), 150, 36),
    ],
)
def test_the_most_confident_boxes_are_kept_in_descending_order(rule, confident, kept):
    ranked = torch.cat([torch.linspace(0.9, 0.2, confident), torch.linspace(0.19, 0, 200)])
    shuffled = ranked[torch.randperm(len(ranked))]
    unsure, rows = rule.keep([torch.zeros(50), shuffled])
    assert torch.equal(shuffled[rows], ranked[:kept])
    assert len(unsure) == rule.min_boxes


@pytest.mark.parametrize("values", [(0, 5), (20, 10), (10, 5000), (10, 100, 20.0)])
def test_impossible_rules_are_refused(values):
    with pytest.raises(UniterError):
        BoxRule(*values)
