"""`detfit doctor`."""

from collections.abc import Sequence

from detfit.commands.command import Command
from detfit.config.checking import check_as
from detfit.config.compose import Request
from detfit.config.fields import Location, Section


class Keys(Section):
    output: Location | None


def run(request: Request, only: Sequence[str] = ()) -> None:
    keys = check_as(Keys, request.command_values)
    from detfit.jobs import doctor

    doctor.run(request, keys.output, only)


COMMAND = Command(
    "doctor",
    "prove the guarantees on this machine's devices",
    ("trainer.devices=4", "--only all_reduce"),
    run,
    job="detfit.jobs.doctor",
    config_keys=("run_dir",),
    usual_keys=("trainer.devices",),
    has_ranks=True,
)
