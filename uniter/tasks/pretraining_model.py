"""The encoder with its pretraining heads."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForPreTraining
from transformers import initialization as init
from transformers.utils import ModelOutput, can_return_tuple

from uniter.data.packing import Pack, Targets
from uniter.errors import UniterError
from uniter.model.config import UniterConfig
from uniter.model.loading import UniterPreTrainedModel
from uniter.model.padding import PaddedInputs, check_shape
from uniter.model.uniter import UniterModel
from uniter.objectives import OBJECTIVES, PAPER_OBJECTIVES, mlm, mrm

NOT_MASKED = -100


@dataclass
class PreTrainingOutput(ModelOutput):
    """The losses, predictions and final states of a pretraining model.

    Attributes:
        loss: the sum of `losses`, with WRA weighted by 0.1. None without targets.
        losses: each objective's unweighted mean loss.
        logits: each objective's predictions, one row per target in row-major order: features for
            "mrfr", distances for "wra". "itm" is always there.
    """

    loss: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    logits: dict[str, Tensor] | None = None
    text_states: Tensor | None = None
    region_states: Tensor | None = None
    pooler_output: Tensor | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class UniterForPreTraining(UniterPreTrainedModel):
    """The encoder with a head for each objective, named as in the original's checkpoints.

    Attributes:
        objectives: the paper's, those without a head, and those of `config.task["objectives"]`
            that this program has. The head of one that it lacks is reported as unused.
    """

    is_contrastive = False

    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "uniter.embeddings.word_embeddings.weight",
        "feat_regress.projection": "uniter.img_embeddings.img_linear.weight",
    }

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.uniter = UniterModel(config)
        names = {*PAPER_OBJECTIVES, *(config.task or {}).get("objectives", ())}
        self.objectives = {k: v for k, v in OBJECTIVES.items() if k in names or not v.head}
        for objective in self.objectives.values():
            if objective.head and objective.head not in self._modules:
                self.add_module(objective.head, objective.build_head(config))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, mlm.MlmHead | mrm.MrfrHead):
            init.zeros_(module.bias)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """Also resize the bias beside the tied decoder, which transformers does not know of."""
        words = super().resize_token_embeddings(*args, **kwargs)
        head: Any = self.get_submodule("cls.predictions")
        head.decoder.out_features = len(words.weight)
        head.bias = nn.Parameter(F.pad(head.bias.detach(), (0, len(words.weight) - len(head.bias))))
        return words

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        region_features: Tensor | None = None,
        region_boxes: Tensor | None = None,
        region_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        region_type_ids: Tensor | None = None,
        masked_regions: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        labels: Tensor | None = None,
        soft_labels: Tensor | None = None,
        itm_labels: Tensor | None = None,
    ) -> PreTrainingOutput:
        """Take the inputs of `UniterModel.forward`, and targets for any of the objectives.

        Args:
            labels: [B, L], the true id of each masked token and -100 elsewhere. Gives "mlm".
            masked_regions: [B, N]. The model hides these features, and gives "mrfr".
            soft_labels: [B, N, num_region_classes]. With `masked_regions`, gives "mrc", "mrc_kl".
            itm_labels: [B], 1 where caption and image match, else 0. Gives "itm" and "wra".
        """
        inputs = PaddedInputs.pack(
            self.config,
            input_ids,
            attention_mask,
            region_features,
            region_boxes,
            region_mask,
            token_type_ids,
            region_type_ids,
            masked_regions,
            inputs_embeds,
            output_attentions,
            output_hidden_states,
        )
        targets = _padded_targets(inputs, labels, soft_labels, itm_labels, self.config)
        if masked_regions is None:
            del targets["mrfr"]
            if soft_labels is not None:
                raise UniterError("soft_labels need masked_regions, to say which are predicted.")
        states = self.uniter.encode(inputs.batch)
        encoded = self.uniter.unpack(states, inputs)
        logits, losses = {}, {}
        for name, target in targets.items():
            objective = self.objectives[name]
            rows = states if objective.reads_all_states else states.index_select(0, target.rows)
            logits[name] = objective.predict(self, rows, inputs.batch.layout).float()
            summed = objective.loss(logits[name], target.labels).sum()
            losses[name] = summed / max(len(target.rows), 1)
        weighted = [loss * self.objectives[name].weight for name, loss in losses.items()]
        logits.setdefault("itm", self.get_submodule("itm_output")(encoded.pooler_output).float())
        total = torch.stack(weighted).sum() if weighted else None
        return PreTrainingOutput(total, losses, logits, **encoded)

    def match_logits(self, **inputs: Any) -> Tensor:
        """Return [B], the logits by which a search ranks these pairs."""
        return self(**inputs).logits["itm"][:, 1]

    def pack_losses(self, pack: Pack) -> dict[str, Tensor]:
        losses = {}
        for name, states in self._states(pack).items():
            objective, targets = self.objectives[name], pack.targets[name]
            loss = objective.training_loss(self, states, targets, pack.batch.layout)
            losses[name] = (loss * targets.real).sum()
        return losses

    def pack_outputs(self, pack: Pack) -> dict[str, Tensor]:
        outputs = {}
        for name, states in self._states(pack).items():
            objective, targets = self.objectives[name], pack.targets[name]
            predictions = objective.predict(self, states, pack.batch.layout).float()
            outcomes = objective.outcomes(predictions, targets, pack.batch)
            outputs[f"{name}/outcomes"] = outcomes[targets.real]
            outputs[f"{name}/loss"] = objective.loss(predictions, targets.labels)[targets.real]
        return outputs

    def _states(self, pack: Pack) -> dict[str, Tensor]:
        """Encode the pack once, and return what each objective's `predict` takes of it."""
        embeddings, layout = self.uniter.embed(pack.batch), pack.batch.layout
        states = {k: embeddings for k in pack.targets if self.objectives[k].reads_embeddings}
        rows = {name: targets.rows for name, targets in pack.targets.items() if name not in states}
        if readers := [name for name in rows if self.objectives[name].reads_all_states]:
            final = self.uniter.encoder(embeddings, layout)
            states |= {k: final if k in readers else final.index_select(0, rows[k]) for k in rows}
        elif rows:  # The last layer then finishes only the rows that the heads read.
            final = self.uniter.encoder(embeddings, layout, torch.cat(list(rows.values())))
            states |= zip(rows, final.split(list(map(len, rows.values()))), strict=True)
        return states


def _padded_targets(
    inputs: PaddedInputs,
    labels: Tensor | None,
    soft_labels: Tensor | None,
    itm_labels: Tensor | None,
    config: UniterConfig,
) -> dict[str, Targets]:
    """Turn the padded call's labels into targets at the pack's rows, by objective."""
    batch, text, regions = inputs.batch, inputs.text, inputs.regions
    masked = batch.masked_regions[: regions.places.shape[0]]
    pairs = {"mrfr": (regions.rows[masked], batch.region_features[batch.masked_regions].detach())}
    if soft_labels is not None:
        check_shape("soft_labels", soft_labels, (*regions.mask.shape, config.num_region_classes))
        pairs["mrc"] = pairs["mrc_kl"] = regions.rows[masked], soft_labels[regions.mask][masked]
    if labels is not None:
        ids = check_shape("labels", labels, text.mask.shape)[text.mask]
        pairs["mlm"] = text.rows[ids != NOT_MASKED], ids[ids != NOT_MASKED]
    if itm_labels is not None:
        matches = check_shape("itm_labels", itm_labels, (len(text.mask),)).long()
        pairs["itm"] = pairs["wra"] = batch.layout.starts, matches
    return {
        name: Targets(rows, values, torch.ones_like(rows, dtype=torch.bool))
        for name, (rows, values) in pairs.items()
    }


AutoModelForPreTraining.register(UniterConfig, UniterForPreTraining)
