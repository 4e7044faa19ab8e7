"""A tiny random model of every kind, and inputs of any size for it."""

import torch

import uniter
from uniter import UniterConfig

WORDS, WIDTH = 30, 6
SOUND = [{"name": "sound", "mean": [0.0, 1.0], "deviation": [1.0, 2.0]}]
TOWERS = [{"name": "siglip"}]
PROBE = {"terms": list(range(2, 900, 3)), "width": 3 * WIDTH + 3}
KINDS = {
    "encoder": ("UniterModel", {}),
    "pretraining": ("UniterForPreTraining", {}),
    "vqa": ("UniterForVisualQuestionAnswering", {}),
    "classification": ("UniterForClassification", {}),
    "snli-ve": ("UniterForVisualEntailment", {}),
    "vcr": ("UniterForVisualCommonsenseReasoning", {}),
    "referring": ("UniterForReferringExpressions", {}),
    "retrieval": ("UniterForImageTextRetrieval", {}),
    "contrastive": ("UniterForImageTextRetrieval", {"task": {"contrastive": True}}),
    "aligned": (
        "UniterForImageTextRetrieval",
        {"task": {"contrastive": True, "text_towers": TOWERS}},
    ),
    "nlvr2": ("UniterForNlvr2", {}),
    "nlvr2-pair": ("UniterForNlvr2", {"task": {"variant": "pair"}}),
    "nlvr2-fusion": ("UniterForNlvr2", {"fusion": {"name": "mro", "vectors": SOUND}}),
    "probe": ("UniterForClassification", {"task": {"probe": PROBE, "text_towers": TOWERS}}),
    "fusion": ("UniterForReferringExpressions", {"fusion": {"name": "gmu", "vectors": SOUND}}),
    "vectors": (
        "UniterForClassification",
        {"fusion": {"name": "linear_sum", "states": None, "vectors": SOUND}},
    ),
}


def tiny(kind, **fields):
    """Build a model whose weights are large enough for every input to matter."""
    torch.manual_seed(0)
    name, extra = KINDS[kind]
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"vocab_size": WORDS, "feature_size": WIDTH, "num_region_classes": 5}
    sizes |= {"num_hidden_layers": 2, "type_vocab_size": 4, "initializer_range": 0.3}
    model = getattr(uniter, name)(UniterConfig(**sizes | {"num_labels": 3} | extra | fields))
    for parameter in model.probe.parameters() if kind == "probe" else ():
        parameter.normal_()
    return model.eval()


def inputs_for(model, rows=4, tokens=5, regions=3):
    """Draw a batch whose padding lies anywhere but at the first position."""

    def mask(width):
        return (torch.rand(rows, width) < 0.7).long().index_fill(1, torch.tensor(0), 1)

    inputs = {
        "input_ids": torch.randint(WORDS, (rows, tokens)),
        "attention_mask": mask(tokens),
        "region_features": torch.randn(rows, regions, WIDTH),
        "region_boxes": torch.rand(rows, regions, 4),
        "region_mask": mask(regions),
        "region_type_ids": torch.randint(1, 3, (rows, regions)),
    }
    if model.config.text_towers:
        inputs["vectors"] = {"tower:siglip": torch.randn(rows, WIDTH)}
    if model.config.vector_names:
        inputs["vectors"] = {"sound": [torch.randn(rows, tokens + 2, 2), mask(tokens + 2)]}
    return inputs if model.config.has_encoder else {"vectors": inputs["vectors"]}
