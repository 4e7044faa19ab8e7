"""Image-text contrast: embed a text and an image apart, near each other if they belong together.

UNITER has no such objective. It makes search cheap, since an image is embedded once for all texts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniter.model.config import UniterConfig

WIDTH = 256
TEMPERATURE = 0.07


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
