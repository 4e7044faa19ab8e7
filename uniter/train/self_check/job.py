"""The job that the self-check hands to its child process, and the trials that it consists of."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from uniter.batch import Capacity
from uniter.data.packing import Step
from uniter.loading.self_check import Verdicts
from uniter.model.encoder import encoder_of
from uniter.model.loading import UniterPreTrainedModel
from uniter.train.config import OptimizerSettings
from uniter.train.engine import Engine, World

JOB = "job.pickle"  # the file in which the child finds its job


class Trial(NamedTuple):
    """One combination of fast paths."""

    kernels: bool = False
    compiled: bool = False
    graphs: bool = False

    @property
    def name(self) -> str:
        return "+".join(path for path, is_on in self._asdict().items() if is_on) or "eager"

    def apply(self, engine: Engine) -> None:
        encoder = encoder_of(engine.model)
        if self.kernels:
            encoder.use_kernels()
            engine.optimizer.uses_kernel = True
        if self.compiled:
            encoder.compile_blocks()
        if self.graphs:
            engine.use_graphs()


@dataclass(frozen=True)
class Job:
    """A model and the shapes to check it on. The last three fields are the run's config's."""

    world: World
    model: UniterPreTrainedModel
    candidates: list[str]  # "kernels", "graphs" or both
    capacity: Capacity  # of the largest pack
    steps: list[Step]  # on the CPU
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    compile: bool | None = None
    activation_checkpointing: bool = False

    def trials(self, verdicts: Verdicts) -> Iterator[Trial]:
        """Yield the trials in order. Later ones depend on the `verdicts` of earlier ones."""
        insists_on_compiling, has_kernels = bool(self.compile), False
        if "kernels" in self.candidates:
            yield (kernels := Trial(kernels=True, compiled=insists_on_compiling))
            has_kernels = "seconds" in verdicts.get(kernels.name, {})
            if has_kernels and "graphs" in self.candidates:
                yield kernels._replace(graphs=True)
        # Compiling takes up to a minute, which is not worth it just to lose to the kernels.
        on_gpu = self.world.device.type == "cuda"
        by_default = self.compile is None and on_gpu and not has_kernels
        yield (library := Trial(compiled=insists_on_compiling or by_default))
        if "graphs" in self.candidates:
            yield library._replace(graphs=True)

    def next_trial(self, verdicts: Verdicts) -> Trial | None:
        return next((t for t in self.trials(verdicts) if t.name not in verdicts), None)
