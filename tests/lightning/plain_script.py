"""A user's script: `plain_script.py RANKS [CHECKPOINT]`. Without a checkpoint, rank 1 is signalled at step 6."""

import os
import signal
import sys

import lightning.pytorch as pl
import torch

from detfit.lightning import GlobalBatchLoader, MemoryGuard


class Module(pl.LightningModule):
    def __init__(self, stop_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.never, self.stop_at = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), stop_at

    def train_dataloader(self):
        return GlobalBatchLoader(torch.linspace(0, 1, 16)[:, None], 5, shuffle=True, num_workers=1)

    def training_step(self, x, _):
        if self.global_step + 1 == self.stop_at and self.global_rank == 1:
            for pid in (os.getpid(), *(worker.pid for worker in torch.multiprocessing.active_children())):
                os.system(f"kill -{os.environ.get('STOP_SIGNAL', signal.SIGTERM.value)} {pid}")
        return (self.layer(x) - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def main(arguments):
    ranks, *checkpoint = arguments
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    options = {"accelerator": "cpu", "devices": int(ranks) // nodes, "num_nodes": nodes, "logger": False}
    trainer = pl.Trainer(strategy="safe_ddp", callbacks=[MemoryGuard()], max_epochs=3, **options)
    trainer.fit(module := Module(None if checkpoint else 6), ckpt_path=next(iter(checkpoint), None))
    if trainer.is_global_zero:
        torch.save(module.state_dict(), "weights.pt")


if __name__ == "__main__":
    print("modules:", *sys.modules, flush=True)
    main(sys.argv[1:])
