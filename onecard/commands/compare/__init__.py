"""`onecard compare`: runs side by side, from their own logs."""

from argparse import Namespace
from typing import Any

from onecard.commands.compare.curves import curves_of
from onecard.commands.compare.groups import grouped, rows_of
from onecard.commands.compare.records import find_runs, read_run
from onecard.commands.compare.table import table_of
from onecard.config.typed import split_overrides
from onecard.data.results import Results
from onecard.messages import UserError, log, notice
from onecard.trainer.run_folder import output_folder

_TAKEN = ("out", "device")  # the second changes nothing, but a script may give it to every command


def run(args: Namespace) -> list[dict[str, Any]]:
    """Print a table of the runs, draw their curves, and return a row for each group that differs only in its seeds."""
    settings = split_overrides(args.overrides)
    if others := [key for key in settings if key not in _TAKEN]:
        raise UserError(f"compare reads each run's own settings, so {others[0]}= cannot be set. It takes out=DIR.")
    groups = grouped([read_run(folder, args.at) for folder in find_runs(args.files)])
    rows, picture = rows_of(groups), curves_of(groups, args.metric)
    log.info(table_of(rows))
    for warning in (warning for row in rows for warning in row["warnings"]):
        notice(warning)
    with Results(output_folder(settings.get("out") or "runs/compare"), "<compare>") as results:
        log.info(f"The curves are in {results.write('curves.png', picture)}.")
    return rows
