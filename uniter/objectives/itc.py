"""Image-text contrast: embed a text and an image apart, near each other if they belong together.

UNITER has no such objective. It makes search cheap, since an image is embedded once for all texts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.batch import Layout, PackedBatch
from uniter.data.packing import Targets
from uniter.model.config import UniterConfig
from uniter.objectives.base import Objective

WIDTH = 256
TEMPERATURE = 0.07


class ImageTextContrast(Objective):
    """Contrasts a caption's mean word embedding with its image's mean region embedding.

    Before the transformer neither side has seen the other, so this needs no pass of its own. It
    puts words and regions in one space early on, where ITM alone takes long to find the link.

    It trains only in one pass, where a target is a group of G sequences. Its labels [G, 2] are the
    sequence that shows each caption's true image, and a number that is equal for copies of that.
    """

    head = None
    reads_embeddings = reads_all_states = True

    def predict(self, model: Any, states: Tensor, layout: Layout) -> Tensor:
        """Return the unit vectors [sequences, 2, H] of each text and of the image shown with it."""
        sides = layout.text(states), layout.regions(states)
        sums = [(values * is_real[..., None]).sum(1).float() for values, is_real in sides]
        return F.normalize(torch.stack(sums, 1), dim=2, eps=1e-4)

    def loss(self, predictions: Tensor, labels: Tensor) -> Tensor:
        texts, shown = predictions.unflatten(0, labels.shape[:2]).unbind(2)
        images = shown.take_along_dim(labels[..., :1], 1)
        return loss(torch.stack([texts, images], 2), labels[..., 1]).mean(1)

    def outcomes(self, predictions: Tensor, targets: Targets, batch: PackedBatch) -> Tensor:
        """Return the vectors [groups, G, 2, H], by which hard negatives are drawn."""
        return predictions.unflatten(0, targets.labels.shape[:2])


class ItcHead(nn.Module):
    temperature = TEMPERATURE

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.text = nn.Linear(config.hidden_size, WIDTH)
        self.image = nn.Linear(config.hidden_size, WIDTH)

    def forward(self, text: Tensor, image: Tensor) -> Tensor:
        """Map mean states [B, H] to unit vectors [B, 2, WIDTH] in float32, the text's first."""
        return F.normalize(torch.stack([self.text(text), self.image(image)], 1).float(), dim=2)


class AlignedHead(nn.Module):
    """Adds a learned change, at first zero, to a backbone's own text and image vectors."""

    temperature = 0.01  # near SigLIP's own

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.text = nn.Linear(config.feature_size, config.feature_size)
        self.image = nn.Linear(2 * config.feature_size, config.feature_size)
        for layer in self.children():
            # At the network's rate, these would soon overwrite what the backbone knows.
            layer.rate_multiplier = 0.2  # type: ignore[assignment]

    def forward(self, frozen: Tensor) -> Tensor:
        """Map unit vectors [B, 3, d] of the text, the image and its mean region to [B, 2, d].

        They are lengthened so that `similarities` gives a cosine over this head's temperature.
        """
        inputs = frozen.to(self.text.weight.dtype)
        changes = torch.stack([self.text(inputs[:, 0]), self.image(inputs[:, 1:].flatten(1))], 1)
        vectors = F.normalize(frozen[:, :2] + changes.float(), dim=2)
        return vectors * (TEMPERATURE / self.temperature) ** 0.5


def similarities(texts: Tensor, images: Tensor) -> Tensor:
    """Map embeddings [..., M, WIDTH] and [..., N, WIDTH] to logits [..., M, N]."""
    return texts @ images.mT / TEMPERATURE


def loss(embeddings: Tensor, image_ids: Tensor) -> Tensor:
    """Return InfoNCE [groups, G] in both directions, within each group of G examples.

    `embeddings` is [groups, G, 2, WIDTH] and `image_ids` is [groups, G]. Two captions of one image
    are not each other's negatives.
    """
    logits = similarities(*embeddings.unbind(2))
    itself = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    same_image = (image_ids[:, :, None] == image_ids[:, None]) & ~itself
    logits = logits.masked_fill(same_image, -torch.inf)
    return (logits.logsumexp(1) + logits.logsumexp(2)) / 2 - logits.diagonal(dim1=1, dim2=2)
