"""What each of torchrun's processes runs in test_many_devices. It writes what it saw to REPORTS/RANK.json."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.parallel import DistributedDataParallel

from slimcut.cli.app import app
from slimcut.training import loop
from slimcut.training.regularising import Regulariser
from slimcut.workflow import workers
from slimcut.workflow.rundir.fingerprint import weights_digest
from tests.test_slimmer import ADAMW, STEPS, Loop

RANK = int(os.environ["RANK"])


def command(*arguments):
    seen = {"stages": [], "written": [], "scored": [], "answers": []}
    train, evaluate, out = workers.train, loop.evaluate, arguments[-1]
    settle = Regulariser.settle

    def watched_train(model, *rest):
        history, warnings = train(model, *rest)
        epochs = [[each.epoch, each.lr, each.val_score, each.params] for each in history]
        seen["stages"].append({"weights": weights_digest(model), "epochs": epochs})
        return history, warnings

    def watched_evaluate(task, model, images, batches):
        batches = list(batches)
        seen["scored"][:] = [float(image.sum()) for images, _ in batches for image in images]
        return evaluate(task, model, images, batches)

    def watched_settle(regulariser):
        settle(regulariser)
        seen["answers"][:] = regulariser.means.tolist()

    def audit(event, details):
        if event == "open" and str(details[0]).startswith(out) and details[2] & (os.O_WRONLY | os.O_RDWR):
            seen["written"].append(str(details[0]))

    workers.train, loop.evaluate, Regulariser.settle = watched_train, watched_evaluate, watched_settle
    loop.time = SimpleNamespace(monotonic=lambda: time.monotonic() * (1 + 500 * RANK))  # rank 1's clock races
    loop.time.perf_counter = time.perf_counter
    loop.CHECKPOINT_SECONDS = 0.5
    sys.addaudithook(audit)
    return {**seen, "status": app(list(arguments), standalone_mode=False) or 0}


def own_loop():
    torch.distributed.init_process_group("gloo")
    own = Loop(ADAMW)
    own.model = DistributedDataParallel(own.model)
    own.run(own.slimmer(), range(1000 * RANK, 1000 * RANK + STEPS))  # each rank has its own batches
    torch.distributed.destroy_process_group()
    return {"weights": weights_digest(own.model), "params": sum(each.numel() for each in own.model.parameters())}


if __name__ == "__main__":
    reports, *given = sys.argv[1:]
    Path(reports, f"{RANK}.json").write_text(json.dumps((partial(command, *given) if given else own_loop)()))
