"""Training on generated data."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from fedmia.defenses.gaussian import GaussianDefense, MechanismSetup
from fedmia.privacy.mechanism import Mechanism, Stage, compute_sampling_rate
from fedmia.tasks.base import TaskName
from fedmia.training.hooks import SubstituteDataset

if TYPE_CHECKING:
    from fedmia.defenses.generated_data.stack import GeneratorStack
    from fedmia.training.job import LocalTrainingJob
    from fedmia.training.preparation import DatasetPreparationContext


class GeneratedData(GaussianDefense):
    """Each client fits a private class-conditional generator to its members, and the shared model
    trains only on its samples. With `epsilon` or `noise_multiplier`, the generator trains with
    DP-SGD, whose record-level guarantee covers all samples and rounds. Otherwise there is none."""

    kind: str = "generated_data"
    tasks: ClassVar[tuple[TaskName, ...]] = ("classification",)
    noise_is_optional: ClassVar[bool] = True
    generator: Literal["vae", "gan", "energy", "autoencoder"] = "vae"
    """`vae` is a conditional VAE (Sohn et al. 2015; under DP, after DP-VaeGM of Chen et al. 2018).
    `gan` is a Wasserstein GAN (after Hu et al. 2022; under DP, after DPGAN of Xie et al. 2018).
    `energy` is a joint energy-based model (after Chen et al. 2021), without DP. `autoencoder`
    reconstructs the reserve, with its labels (after DP-AuGM of Chen et al. 2018)."""
    latent: int = Field(8, ge=1, le=1000)
    """The dimension of the latent space, which `energy` does not have."""
    width: int = Field(64, ge=1, le=10_000)
    """The width of each network's hidden layer."""
    steps: int | None = Field(None, ge=1, le=10**6)
    """The number of Adam steps that train the generator, at `training.batch_size`. By default 400,
    or 150 for `energy`, each of whose steps takes 20 Langevin steps."""
    samples: int = Field(4, ge=1, le=1000)
    """The number of generated samples per member, or for `autoencoder` per reserve row."""

    @model_validator(mode="after")
    def _validate_generator(self) -> Self:
        if self.generator == "energy":
            self._require_defaults("a generator other than 'energy'", "latent")
            if self.has_noise_setting:
                raise ValueError(
                    "generator='energy' does not support epsilon or noise_multiplier; use 'vae', "
                    "'gan' or 'autoencoder'"
                )
        return self

    @property
    def uses_reserve(self) -> bool:  # type: ignore[override]
        return self.generator == "autoencoder"

    @property
    def stage(self) -> Stage | None:
        return "dataset" if self.has_noise_setting else None

    @property
    def _step_count(self) -> int:
        return self.steps or (150 if self.generator == "energy" else 400)

    def create_base_mechanism(self, default: Mechanism, setup: MechanismSetup) -> Mechanism:
        sampling_rate = compute_sampling_rate(setup.member_count, setup.batch_size)
        return Mechanism(
            stage="dataset", sampling_rate=sampling_rate, steps_per_round=self._step_count
        )

    def prepare(self, context: DatasetPreparationContext) -> list[SubstituteDataset]:
        trainer = context.trainer
        jobs = [self._create_job(context, index) for index in range(len(context.jobs))]
        datasets = {}
        for job_indices in trainer.group_into_stacks(jobs):
            generators = self._import_stack_class()(
                trainer,
                [jobs[index] for index in job_indices],
                [context.rngs[index] for index in job_indices],
                self.latent,
                self.width,
            )
            generators.fit_weights()
            for model_index, job_index in enumerate(job_indices):
                datasets[job_index] = generators.generate_dataset(model_index, self.samples)
        return [datasets[index] for index in range(len(jobs))]

    def _create_job(self, context: DatasetPreparationContext, index: int) -> LocalTrainingJob:
        client_job = context.jobs[index]
        job = replace(
            context.create_job(index, client_job.rows, self._step_count), reserve=client_job.reserve
        )
        if not self.has_noise_setting:
            return job
        mechanism = cast(Mechanism, context.mechanisms[index])
        return replace(job, mechanism=mechanism, canary_rows=client_job.canary_rows)

    def _import_stack_class(self) -> type[GeneratorStack]:
        from fedmia.defenses.generated_data import energy, gan, vae  # They import torch.

        stack_classes: dict[str, type[GeneratorStack]] = {
            "vae": vae.VaeStack,
            "gan": gan.GanStack,
            "energy": energy.EnergyStack,
            "autoencoder": vae.AutoencoderStack,
        }
        return stack_classes[self.generator]
