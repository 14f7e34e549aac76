"""Users' callbacks. Lightning's own that would fight detfit for a job are refused, with the key that does it."""

from collections.abc import Mapping

from lightning.pytorch import Callback, callbacks

from detfit.config.fields import Target
from detfit.config.targets import check_arguments, class_of, instantiate_as
from detfit.errors import UserError

REFUSED = {
    callbacks.BaseFinetuning: "Set backbone.freeze and backbone.unfreeze_at",
    callbacks.BatchSizeFinder: "Set micro_batch_size to what fits in memory, which does not change the result",
    callbacks.LearningRateFinder: "Try rates with --multirun optim.lr=1e-4,1e-3",
    callbacks.GradientAccumulationScheduler: "Set batch_size to the whole step, and micro_batch_size to what fits",
    callbacks.StochasticWeightAveraging: "Set ema.decay, which averages the weights",
    callbacks.WeightAveraging: "Set ema.decay, which averages the weights",
    callbacks.ModelPruning: "It renames the weights. Prune a checkpoint's weights, and go on from them with init_from",
    callbacks.BasePredictionWriter: "Run detfit predict with source=DIR",
    callbacks.OnExceptionCheckpoint: "One rank would wait for the others. Set save.every_steps or save.every_minutes",
    callbacks.ThroughputMonitor: "It counts one rank's batches. system.jsonl has the times, and trainer.profiler more",
    callbacks.ProgressBar: "detfit draws its own bar. Set logger for more",
}


def check_callbacks(configs: Mapping[str, Target | None]) -> None:
    """It makes none, because a constructor may do what is meant for the ranks alone."""
    for name, config in configs.items():
        if config:
            _refuse_if_unfit(name, class_of(config))
            check_arguments(config)


def build_callbacks(configs: Mapping[str, Target | None]) -> list[Callback]:
    built = {name: instantiate_as(Callback, config) for name, config in configs.items() if config}
    for name, callback in built.items():  # for those that a function has made
        _refuse_if_unfit(name, type(callback))
    return list(built.values())


def _refuse_if_unfit(name: str, kind: type) -> None:
    for refused, remedy in REFUSED.items():
        if issubclass(kind, refused):
            raise UserError(f"callbacks.{name}: {kind.__name__} does not work in detfit. {remedy}.")
