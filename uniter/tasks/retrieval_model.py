"""The retrieval model, and scoring every caption with every image from embeddings made once."""

from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from uniter.batch import Capacity, Layout, PackedBatch, Vectors, to_device
from uniter.data.corpus import Corpus
from uniter.data.packing import Pack, Sharding
from uniter.data.sequences import Sequences
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.model.checkpoint import Checkpoint
from uniter.model.config import TOWER_PREFIX, UniterConfig
from uniter.model.layers import Float32Linear
from uniter.model.padding import NamedVectors, PaddedInputs
from uniter.objectives import itc
from uniter.ops.dropout import dropout
from uniter.tasks.finetuning.model import Embedded, UniterForTask
from uniter.tasks.finetuning.probe import ALIGNED, text_vectors, unit_regions
from uniter.tasks.task import Runner

MARGIN = 0.2
IMAGES_PER_CHUNK = 16
MAX_PAIRS = 2**31  # 8 GB of scores; COCO's test split has 125 million


class UniterForImageTextRetrieval(UniterForTask):
    """The encoder with a head that ranks pairs. Logits are [B, 1].

    A pretrained model's are its ITM match logits, for zero-shot use. A contrastive model also
    embeds texts and images apart. Its logit is the similarity of the two embeddings, plus the joint
    head's correction to it. With an aligned text tower, the embeddings start as the backbone's.

    Labels are [groups, B / groups]: 1 for the one true pair of each group of rows, else 0.
    """

    head_modules = ("rank_output", "itc_output")
    outputs, link = 1, "identity"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.is_contrastive = bool(self.settings.get("contrastive"))
        if self.is_contrastive:
            self.starts_from_baseline = bool(config.text_towers)
            self.itc_output = (itc.AlignedHead if config.text_towers else itc.ItcHead)(config)
            self.embedding_width = self.itc_output.text.out_features
            self.post_init()

    def zero_head(self) -> None:
        super().zero_head()
        for parameter in self.itc_output.parameters():
            parameter.data.zero_()

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.has("rank_output"):
            return checkpoint
        match = {
            name.replace("itm_output", "rank_output"): tensor[1:].clone()
            for name, tensor in checkpoint.tensors.items()
            if name.startswith("itm_output.")
        }
        return replace(checkpoint, tensors=checkpoint.without("itm_output").tensors | match)

    def build_head(self, config: UniterConfig) -> None:
        self.rank_output = Float32Linear(config.hidden_size, 1)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim != 2 or labels.numel() != len(logits):
            raise UniterError(f"labels must be [groups, rows of each], for {len(logits)} rows.")
        if self.is_contrastive:
            # Negatives are drawn by similarity, so a softmax learns just what that lacks.
            return super().losses(logits.view(labels.shape), labels.float())
        scores = logits.view(labels.shape).sigmoid()
        true = (scores * labels).sum(1, keepdim=True)
        return ((MARGIN + scores - true).relu() * (labels == 0)).sum(1) / (labels.shape[1] - 1)

    def final_logits(self, embedded: Embedded, logits: Tensor) -> Tensor:
        if not self.is_contrastive:
            return logits
        return logits + itc.similarities(*self._encode_apart(embedded).split(1, dim=1))[:, 0]

    def match_logits(self, **inputs: Any) -> Tensor:
        """Return [B], the logits by which a search ranks these pairs."""
        return self(**inputs).logits[:, 0]

    def get_embeddings(
        self, *args: Any, vectors: NamedVectors | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Return unit vectors [B, width] for the texts and for the images of `forward`'s inputs.

        Neither sees the other, so either may be left out; its vectors then mean nothing.
        """
        if not self.is_contrastive:
            raise UniterError(
                f"{self.name_or_path} cannot embed texts and images apart. "
                "Finetune it for retrieval with task.contrastive=true."
            )
        kwargs["vectors"] = vectors
        batch = PaddedInputs.pack(self.config, *args, **kwargs).batch
        if self.config.text_towers and not batch.layout.text_lengths.any():
            blank = torch.zeros(len(batch.layout.starts), self.embedding_width, device=self.device)
            batch = replace(batch, vectors={TOWER_PREFIX + ALIGNED: Vectors.of(blank)})
        embeddings = F.normalize(self._encode_apart(self.embed(batch)), dim=2)
        return embeddings[:, 0], embeddings[:, 1]

    def embed(self, batch: PackedBatch) -> Embedded:
        frozen = None
        if self.config.text_towers:
            regions, _, whole = unit_regions(batch)
            frozen = torch.stack(
                [text_vectors(batch, ALIGNED), whole, F.normalize(regions.sum(1))], 1
            )
        if self.training and (probability := self.settings.get("feature_dropout")):
            features = dropout(batch.region_features.to(self.dtype), probability)
            batch = replace(batch, region_features=features)
        return replace(super().embed(batch), frozen=frozen)

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        """Also take "itc" packs, whose targets are groups, labelled with their images' ids."""
        if not (groups := pack.targets.get("itc")):
            return super().pack_losses(pack)
        embeddings = self._encode_apart(self.embed(pack.batch)).unflatten(0, groups.labels.shape)
        return {"itc": (itc.loss(embeddings, groups.labels).sum(1) * groups.real).sum()}

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        if not (targets := pack.targets.get("itc")):
            return super().pack_outputs(pack)
        embeddings = self._encode_apart(self.embed(pack.batch))
        return {"example": targets.labels[targets.real], "output": embeddings[targets.real]}

    def _encode_apart(self, embedded: Embedded) -> Tensor:
        """Return [sequences, 2, itc.WIDTH]: the embeddings of each one's text and image."""
        if embedded.frozen is not None:
            return self.itc_output(embedded.frozen)
        layout = embedded.layout
        states = self.uniter.encoder(embedded.states, replace(layout, segments=layout.apart))
        return self.itc_output(*self.pool(states, layout))

    def embed_text(self, batch: PackedBatch) -> Embedded:
        return Embedded(self.uniter.embed_text(batch), batch.layout, batch.vectors)

    def embed_regions(self, batch: PackedBatch) -> Tensor:
        return self.uniter.embed_regions(batch)

    def score_embedded(self, captions: Embedded, regions: Tensor, layout: Layout) -> Tensor:
        """Return the logits [sequences] of captions with one image, as `layout` arranges them."""
        assert captions.states is not None
        states = torch.cat([captions.states, regions]).index_select(0, layout.source)
        return self.logits(Embedded(states, layout, captions.vectors))[:, 0]


class AllPairs:
    """Scores every caption with every image, split over ranks and resumably.

    Captions are embedded once and kept on the device. An image is embedded in its turn.
    """

    def __init__(self, corpus: Corpus, runner: Runner, sharding: Sharding) -> None:
        self._corpus, self._runner, self._sharding = corpus, runner, sharding
        self._firsts = corpus.first_examples
        if len(self._firsts) * len(corpus) > MAX_PAIRS:
            raise UniterError(
                f"{len(self._firsts):,} images and {len(corpus):,} captions make more than "
                f"{MAX_PAIRS:,} pairs. Score a smaller split."
            )
        # Sorted by length, so that a pack's sequences are alike, and images that follow each other
        # can share their packs' layouts.
        self._captions = corpus.text_lengths.argsort(kind="stable")
        self._images = corpus.region_counts[self._firsts].argsort(kind="stable")
        self._lengths = corpus.text_lengths[self._captions]
        tokens = np.cumsum(self._lengths + int(corpus.region_counts.mean()))
        cuts = np.flatnonzero(np.diff(tokens // sharding.tokens_per_pack)) + 1
        self._blocks = [slice(*pair) for pair in pairwise([0, *cuts, len(corpus)])]
        self._layouts = lru_cache(maxsize=1)(self._make_layouts)

    def scores(self, scratch: Path | None) -> np.ndarray:
        """Return [images, examples] on every rank. Finished chunks are kept in `scratch`."""
        rank, ranks, _ = self._sharding
        texts = [self._embed("embed_text", self._captions[block], 0) for block in self._blocks]
        starts = range(0, len(self._images), IMAGES_PER_CHUNK)
        finished = {}
        for turn in tqdm(range(0, len(starts), ranks), "Scoring pairs", delay=2, disable=rank > 0):
            # Every rank makes the same number of calls, repeating work at the end if need be.
            start = starts[min(turn + rank, len(starts) - 1)]
            size = min(IMAGES_PER_CHUNK, len(self._images) - starts[turn])
            chunk = self._images[np.arange(start, start + size).clip(max=len(self._images) - 1)]
            path = scratch / f"{start}.npy" if scratch else None
            if path and path.exists():
                finished[start] = np.load(path)
                continue
            rows = torch.stack([self._score_image(self._firsts[image], texts) for image in chunk])
            finished[start] = rows[: len(self._images) - start].cpu().numpy()
            if path:
                with atomic(path) as partial, partial.open("wb") as file:
                    np.save(file, finished[start])

        scores = np.empty((len(self._firsts), len(self._corpus)), np.float32)
        for chunks in self._runner.gather(finished):
            for start, rows in chunks.items():
                scores[np.ix_(self._images[start : start + len(rows)], self._captions)] = rows
        return scores

    def _score_image(self, example: int, texts: list[Embedded]) -> Tensor:
        regions = self._embed("embed_regions", np.array([example]), images=1)
        pairs = zip(texts, self._layouts(len(regions)), strict=True)
        call = self._runner.call
        return torch.cat([call("score_embedded", text, regions, layout) for text, layout in pairs])

    def _embed(self, method: str, examples: np.ndarray, images: int) -> Any:
        """Call the model's `method` on the examples' texts, with that many of their images."""
        text, shown = self._corpus.text(examples), self._corpus.images[examples, :images]
        sequences = Sequences.of(self._corpus, text, shown).for_scoring()
        batch = sequences.read(Capacity.holding(sequences.text_lengths, sequences.region_counts))
        return self._runner.call(method, to_device(batch, self._runner.device))

    def _make_layouts(self, regions: int) -> list[Layout]:
        """Lay out each block of captions so that all of them share one image's regions."""
        layouts = []
        for block in self._blocks:
            lengths = self._lengths[block]
            layout = Layout.of(lengths, np.full_like(lengths, regions))
            source, text = layout.source, layout.capacity.text
            source = torch.where(source < text, source, text + (source - text) % regions)
            layouts.append(to_device(replace(layout, source=source), self._runner.device))
        return layouts
