"""The rows of the doctor's table. Each function is one, and gives it its name."""

import json
import math
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from detfit.config.compose import as_override, compose
from detfit.distributed.memory_usage import MB
from detfit.distributed.topology import Topology
from detfit.doctor import probes
from detfit.doctor.comparing import checkpoint, deviations, differences, rows
from detfit.doctor.trials import TINY, NotApplicableError, TrialError, Trials
from detfit.messages import counted, listing

# Kernels round by the batch's shape, and a ReLU that tips over makes up to 1e-3 of that. A real fault gives over 0.1.
_MOST_DEVIATION = 2e-2
_REINSTALL = (
    "Install detfit again in a new environment, with its constraints.txt. If this row still fails, report it with "
    "doctor.json"
)


@dataclass(frozen=True)
class Finding:
    status: Literal["passed", "failed", "skipped", "measured"]  # a measurement has no right value
    summary: str
    values: dict[str, Any] = field(default_factory=dict)
    remedy: str | None = None


def _judged(holds: bool, summary: str, values: dict[str, Any], remedy: str) -> Finding:
    return Finding("passed", summary, values) if holds else Finding("failed", summary, values, remedy)


def versions(trials: Trials) -> Finding:
    hosts = _hosts(trials)
    first = hosts[0]["versions"]
    others = sorted({host["host"] for host in hosts if host["versions"] != first})
    summary = ", ".join(f"{name} {number}" for name, number in first.items())
    remedy = f"{listing(others)} has other versions than rank 0. Give every node the same environment."
    values = {host["host"]: host["versions"] for host in hosts}
    return _judged(not others, summary, values, remedy) if len(hosts) > 1 else Finding("measured", summary, values)


def devices(trials: Trials) -> Finding:
    models, topology = _device_models(trials), trials.all
    summary = f"{topology.ranks} ranks on {counted(topology.nodes, 'node')}: {listing(models)}"
    if topology.gpus and trials.given.ranks == 1:
        summary += ", sharing one GPU"
    return Finding("measured", summary, {"ranks": topology.ranks, "nodes": topology.nodes, "models": models})


def shared_memory(trials: Trials) -> Finding:
    free, needed = min(host["shared_memory_bytes"] for host in _hosts(trials)) / MB, 512 * trials.given.local_ranks
    summary, values = f"{free:.0f} MB in /dev/shm", {"mb": free}
    if not trials.given.gpus:  # CPU ranks have no loader workers
        return Finding("measured", summary, values)
    remedy = f"Loader workers need {needed} MB for their batches. In Docker, add --shm-size=8g; or set data.workers=0."
    return _judged(free >= needed, summary, values, remedy)


def cores(trials: Trials) -> Finding:
    fewest = min(host["cores"] for host in _hosts(trials))
    summary, values = f"{fewest} for each rank, with {trials.given.local_ranks} on a node", {"for_each_rank": fewest}
    if not trials.given.gpus:
        return Finding("measured", summary, values)
    remedy = "A rank needs a core, and its loader more. Give each 5 or more: srun --cpus-per-task, docker --cpus."
    return _judged(fewest >= 2, summary, values, remedy)


def all_reduce(trials: Trials) -> Finding:
    remedy = (
        "Run again with NCCL_DEBUG=INFO. Within a node, try NCCL_P2P_DISABLE=1. Between nodes, open the ports and "
        "name the interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
    )
    try:
        found = trials.run("all_reduce", trials.all, partial(probes.time_all_reduce, trials.hang_seconds))[0]
    except TrialError as error:
        return Finding("failed", "the ranks cannot exchange a tensor", remedy=f"{error}\n{remedy}")
    summary = f"{found['gb_per_second']:.2f} GB/s over {found['backend']}"
    if found["wrong_ranks"]:
        summary += ", with a wrong sum"
    return _judged(not found["wrong_ranks"], summary, found, remedy)


def same_result(trials: Trials) -> Finding:
    return _agreement(trials, _short_run(trials, "all", trials.all), f"1 rank against {trials.all.ranks}")


def resume(trials: Trials) -> Finding:
    stopped = _short_run(trials, "stopped", trials.one, "stop_at_step=2")
    if (step := checkpoint(stopped)["global_step"]) != 2:
        return Finding("failed", f"the run was to stop at step 2, and went on to {step}", remedy=f"{_REINSTALL}.")
    resumed = trials.train("resumed", trials.all, *as_override("resume", stopped), NVIDIA_TF32_OVERRIDE="0")
    return _agreement(trials, resumed, f"stopped on 1 rank, resumed on {trials.all.ranks}")


def exact(trials: Trials) -> Finding:
    _require_one_device_model(trials)
    recipe = (*_short_recipe(trials), "exact=true", "micro_batch_size=1")
    found = differences(trials.train("exact-one", trials.one, *recipe), trials.train("exact-all", trials.all, *recipe))
    summary = f"1 rank against {trials.all.ranks}: " + (f"{listing(found)} differ" if found else "the same bits")
    return _judged(not found, summary, {"differences": found}, f"Do not rely on exact=true here. {_REINSTALL}.")


def validation(trials: Trials) -> Finding:
    """A model is trained until it finds something, and then validated with a learning rate that changes nothing."""
    _require_one_device_model(trials)
    images = 4 * trials.all.ranks + 1
    recipe = (*TINY, "exact=true", "loss_group_size=4", "micro_batch_size=1", "model.score_threshold=0.02")
    quickly = ("epochs=10", "val.every_epochs=10", "optim.lr=8e-3", "optim.warmup_steps=10")
    trained = trials.train("trained", trials.one, *recipe, *quickly, trials.data(16, images))
    again = (*recipe, *as_override("init_from", trained / "checkpoints/best.ckpt"), "epochs=1", "optim.lr=1e-30")
    uneven = trials.train("uneven", trials.all, *again, trials.data(4, images))
    trials.train("empty", trials.all, *again, trials.data(4, 1))  # a rank without an image must not hold up the others
    expected, found = ({k: v for k, v in rows(run)[-1].items() if k.startswith("val/")} for run in (trained, uneven))
    values = {"images": images, "one_rank": expected, "all_ranks": found}
    if not expected["val/bbox_ap"]:
        return Finding("failed", "the model learnt nothing, so there is no score to compare", values, f"{_REINSTALL}.")
    summary = f"{images} images: box AP {expected['val/bbox_ap']:.4f} on 1 rank, {found['val/bbox_ap']:.4f} on all"
    return _judged(found == expected, summary, values, f"Score with `eval` on one device. {_REINSTALL}.")


def bf16(trials: Trials) -> Finding:
    """Or fp16, on a GPU that has only that."""
    if (precision := _devices(trials)[0]["precision"]) == "32-true":
        raise NotApplicableError("the GPU has no tensor cores, so precision=auto is float32")
    mixed = _short_run(trials, "bf16", trials.one, f"trainer.precision={precision}", "stop_at_step=2")
    found = _deviations(trials, mixed)
    loss, norm = found["loss"], found["grad_norm"]
    summary = f"{precision} against float32: {loss:.1e} apart in loss, {norm:.1e} in grad_norm"
    holds = 0 < loss < 0.05 and norm < 0.25  # with an equal loss, nothing ran in half precision
    return _judged(holds, summary, {"loss": loss, "grad_norm": norm}, f"Use trainer.precision=32-true. {_REINSTALL}.")


def host_reads(trials: Trials) -> Finding:
    (found,) = trials.run("host_reads", trials.one, partial(probes.count_in_a_pass, compose(TINY).config))
    summary = f"{found['host_reads']} in a micro-batch of {found['operations']} operations"
    remedy = f"Over 4 reads leave a GPU waiting for the host, which costs only speed. {_REINSTALL}."
    return _judged(found["operations"] > 0 and found["host_reads"] <= 4, summary, found, remedy)


def speed(trials: Trials) -> Finding:
    subject, batch_size, worst = _timed_run(trials)
    values = {"images_per_second": batch_size / worst["step_seconds"], "waiting_for_data": worst["waiting"]}
    summary = f"{values['images_per_second']:.1f} images a second ({subject}), {worst['waiting']:.0%} waiting for data"
    remedy = "The loader is too slow. Give each rank more cores, and train with a larger data.workers."
    return _judged(worst["waiting"] <= 0.2, summary, values, remedy)


def peak_memory(trials: Trials) -> Finding:
    _, _, worst = _timed_run(trials)
    summary = f"{worst['host_mb']:.0f} MB for a rank"
    if worst["gpu_mb"]:
        summary += f", and {worst['gpu_mb']:.0f} MB of its GPU"
    return Finding("measured", summary, {name: worst[name] for name in ("host_mb", "gpu_mb")})


def stuck_rank(trials: Trials) -> Finding:
    _short_run(trials, "all", trials.all)
    limit = max(4, math.ceil(trials.seconds["all"]))  # no honest pause is longer than that whole run
    stall, said = "+callbacks.stall={_target_:detfit.doctor.probes.Stall}", "The run ended without an error."
    try:
        _short_run(trials, "stuck", trials.all, stall, f"guards.hang_seconds={limit}")
    except TrialError as error:
        said = str(error)
    stuck, named = trials.all.ranks - 1, [int(rank) for rank in re.findall(r"Rank (\d+) is (?:stuck|silent)", said)]
    summary = f"stalled rank {stuck}; the job named {f'rank {listing(named)}' if named else 'none'}"
    remedy = f"{said}\nThe job was to end with that rank's name and stack. Give your jobs a time limit. {_REINSTALL}."
    has_stack, ended = "on_train_batch_start" in said, trials.seconds["stuck"] < trials.most_seconds
    holds = named == [stuck] and has_stack and ended
    if named and not has_stack:
        summary += ", without its stack"
    if not ended:
        summary += ", and did not end"
    return _judged(holds, summary, {"stalled": stuck, "named": named, "hang_seconds": limit}, remedy)


CHECKS = {
    check.__name__: check
    for check in (
        versions, devices, shared_memory, cores, all_reduce, same_result, resume, exact, validation, bf16, host_reads,
        speed, peak_memory, stuck_rank,
    )
}  # fmt: skip


def _hosts(trials: Trials) -> list[dict[str, Any]]:
    return trials.run("hosts", trials.given, probes.describe_host)


def _devices(trials: Trials) -> list[dict[str, Any]]:
    return trials.run("devices", trials.given, probes.describe_devices)


def _device_models(trials: Trials) -> list[str]:
    return sorted({model for found in _devices(trials) for model in found["models"]})


def _require_one_device_model(trials: Trials) -> None:
    if len(_device_models(trials)) > 1:
        raise NotApplicableError("it compares bits, which are the same on one device model only")


def _short_recipe(trials: Trials) -> tuple[str, ...]:
    """Two epochs of three steps, which the ranks cannot share evenly."""
    batch_size = 2 * trials.all.ranks + 1
    return (*TINY, trials.data(3 * batch_size - 1, 3), f"batch_size={batch_size}", "epochs=2")


def _short_run(trials: Trials, name: str, topology: Topology, *overrides: str) -> Path:
    """Rounding must stay small: TF32 is off, and every proposal is sampled, so their order does not matter."""
    every_proposal = ("model.proposals=8", "model.rois_per_image=48")
    return trials.train(name, topology, *_short_recipe(trials), *every_proposal, *overrides, NVIDIA_TF32_OVERRIDE="0")


def _deviations(trials: Trials, run: Path) -> dict[str, float]:
    reference = _short_run(trials, "one", trials.one)
    return deviations(run, reference, checkpoint(reference, "step-0000003.ckpt")["state_dict"])


def _agreement(trials: Trials, run: Path, subject: str) -> Finding:
    found = _deviations(trials, run)
    worst = max(found, key=lambda name: found[name])
    summary = f"{subject}: {found[worst]:.1e} apart in {worst} (limit {_MOST_DEVIATION:.0e})"
    remedy = f"Keep each run on one rank count. {_REINSTALL}."
    return _judged(all(value < _MOST_DEVIATION for value in found.values()), summary, found, remedy)


def _timed_run(trials: Trials) -> tuple[str, int, dict[str, float]]:
    """What was trained, its batch size, and the worst of the ranks' measurements."""
    if trials.given.gpus:
        heads, backbone, size, images, warm_up, steps = [], "resnet50", 800, 4, 15, 45
    else:
        heads = ["model.fpn_channels=64", "model.box_layers=[256,256]", "model.mask_channels=48"]
        heads += ["model.proposals=300", "model.rois_per_image=96", "model.mask_rois_per_image=12"]
        backbone, size, images, warm_up, steps = "resnet18", 160, 2, 1, 4
    ranks, data = trials.given.ranks, trials.data(32, 1, repeats=1000)  # so that no epoch ends
    recipe = (
        *heads, f"backbone.name={backbone}", "backbone.pretrained=false", "backbone.freeze=0", "augment=flip",
        f"image_size={size}", f"batch_size={images * ranks}", f"stop_at_step={steps}", "logger=none", data,
        f"+callbacks.stopwatch={{_target_:detfit.doctor.probes.Stopwatch,warm_up_steps:{warm_up}}}",
    )  # fmt: skip
    run = trials.train("timed", trials.given, *recipe, "guards.restarts=0")
    by_rank = json.loads((run / "stopwatch.json").read_text())
    worst = {key: max(own[key] for own in by_rank) for key in by_rank[0]}
    return f"mask_rcnn, {backbone}, {size} px, ranks: {ranks}", images * ranks, worst
