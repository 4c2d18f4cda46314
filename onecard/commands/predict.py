"""`onecard predict`: results and pictures for the user's own files."""

from argparse import Namespace

from onecard.messages import UserError, log, user_path
from onecard.trainer.device import open_device
from onecard.trainer.evaluation import evaluator_for
from onecard.trainer.run_folder import output_folder
from onecard.trainer.setup import prepare


def run(args: Namespace) -> dict[str, list[str]]:
    """Write the results, and return their files."""
    files = [user_path(name) for name in args.files]
    if not files:
        raise UserError("predict needs the files or folders to work on, after the settings.")
    for file in files:
        if not file.exists():
            raise UserError(f"There is no file or folder {file}. Check the path.")
    setup = prepare(args.config, args.overrides, "predict")
    device = open_device(setup.config.device, cudnn_benchmark=setup.config.memory.cudnn_benchmark)
    evaluator = evaluator_for(setup, device)
    out = output_folder(setup.config.out or "predictions")
    written = setup.task.predict(evaluator.model, evaluator.infer, files, out)
    log.info(f"Wrote {len(written)} file(s) to {out}.")
    return {"files": [str(path) for path in written]}
