"""A PyTorch job that can be preempted, or lose a rank or a node, and ends with the same weights.

    muster run --preemptible --warn USR1@1m -- python resumable.py model.pt
    muster run --replicas 2 --retries 3 --retry-on failure -- python resumable.py model.pt

The checkpoint must be in a directory that every node has.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed

STEPS = 3000
SAVE_EVERY = 500


def main(checkpoint: Path) -> None:
    warned = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: warned.set())
    rank, is_gang = int(os.environ.get("RANK", "0")), "WORLD_SIZE" in os.environ

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    if is_gang:
        torch.distributed.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model) if is_gang else model
    print(f"process {os.getpid()} starts at step {step}", flush=True)

    while step < STEPS:
        # Each batch follows from its step, so a second attempt sees what the first would have.
        inputs = torch.randn(512, 16, generator=torch.Generator().manual_seed(step * 1000 + rank))
        optimizer.zero_grad()
        (trained(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
        step += 1
        must_stop = warned.is_set()
        if rank == 0 and (must_stop or step % SAVE_EVERY == 0):
            # A checkpoint that is half written must never take the place of a whole one.
            draft = checkpoint.with_suffix(".draft")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(checkpoint)
            print(f"saved step {step}", flush=True)
        if must_stop:
            sys.exit("stopped at a warning")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
