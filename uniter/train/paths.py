"""Which fast paths a run takes."""

import logging
from typing import NamedTuple, Self

from uniter.model.config import UniterConfig
from uniter.model.encoder import encoder_of
from uniter.ops.attention import attention_path
from uniter.ops.kernels import kernels_fit, norm_fits
from uniter.train.config import TrainConfig
from uniter.train.engine import Engine, World

logger = logging.getLogger(__name__)


class Paths(NamedTuple):
    """
    Attributes:
        attention: "triton", "flash" or "grouped"; None without an encoder.
        kernels: whether Triton kernels run attention, norms, GELU, IPOT and the plain AdamW.
    """

    attention: str | None
    kernels: bool
    compiled: bool
    graphs: bool

    @classmethod
    def choose(cls, config: TrainConfig, world: World, sizes: UniterConfig) -> Self:
        """What the config asks for, as far as the device and the model allow."""
        if not sizes.has_encoder:
            return cls(None, kernels=False, compiled=False, graphs=False)
        # ZeRO-3 gathers weights in hooks on each module, which none of these paths would call.
        whole = world.zero_stage != 3
        kernels = config.kernels and whole and fits_kernels(world, sizes)
        library = attention_path(world.device, world.dtype, sizes.head_size)
        attention = "triton" if kernels else library
        compiled = config.compile
        if compiled is None:
            compiled = world.device.type == "cuda" and whole and not kernels
        # Grouped attention is shaped by each pack's lengths, and checkpointing reads the generator.
        fixed = attention != "grouped" and not config.activation_checkpointing
        return cls(attention, kernels, compiled, graphs=config.graphs and whole and fixed)

    def apply(self, config: TrainConfig, engine: Engine) -> None:
        for name in NEEDS:
            if getattr(config, name) and not getattr(self, name):
                warn_unavailable(name)
        if self.attention is None:
            return
        encoder = encoder_of(engine.model)
        encoder.gradient_checkpointing = config.activation_checkpointing
        if self.kernels:
            encoder.use_kernels()
            engine.uses_kernels = True
        if self.compiled:
            encoder.compile_blocks()
        if self.graphs:
            engine.use_graphs()

    def __str__(self) -> str:
        if self.attention is None:
            return "no encoder"
        blocks = "fused" if self.kernels else "compiled" if self.compiled else "eager"
        graphs = ", in CUDA graphs" if self.graphs else ""
        return f"{self.attention} attention and {blocks} blocks{graphs}"


NEEDS = {
    "kernels": "a Hopper GPU, bf16 or fp16, heads 64 wide, GELU, and no ZeRO-3",
    "graphs": "flash or Triton attention, and neither ZeRO-3 nor activation_checkpointing",
}


def warn_unavailable(path: str) -> None:
    logger.warning("The %s need %s, so this runs without them", path, NEEDS[path])


def fits_kernels(world: World, sizes: UniterConfig) -> bool:
    layers = norm_fits(sizes.hidden_size) and sizes.hidden_act == "gelu"
    return sizes.has_encoder and layers and kernels_fit(world.device, world.dtype, sizes.head_size)
