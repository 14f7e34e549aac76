"""What happens in and around the backward pass."""

import copy

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ddp_programs.parts import ONE, STOCK, Toy, numbers, program


class Heads(Toy):
    """Each sample uses one of two heads, so a rank may leave one unused."""

    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ParameterList(torch.tensor(0.5) for _ in range(2))

    def features(self, batch):
        return self.weight * batch

    def training_step(self, batch, _):
        pairs = zip(batch, self.features(batch), strict=True)
        return sum((self.heads[int(x) % 2] * (feature + 1) - x).square() for x, feature in pairs) / len(batch)


class MeanOverRanks(torch.autograd.Function):
    """Communicates in both directions, as SyncBatchNorm does."""

    @staticmethod
    def forward(ctx, value):
        return MeanOverRanks.backward(ctx, value)

    @staticmethod
    def backward(ctx, value):
        if dist.is_initialized():
            dist.all_reduce(value := value / dist.get_world_size())
        return value


@program(STOCK, raises=True)
def detached_loss(side):
    class Detached(Toy):
        def training_step(self, batch, index):
            return super().training_step(batch, index).detach()

    side.trainer().fit(Detached(), numbers(4))


@program(STOCK, raises=True)
def detached_loss_in_manual_optimisation(side):
    class Detached(Toy):
        def training_step(self, batch, _):
            self.manual_backward(batch.mean())

    (module := Detached()).automatic_optimization = False
    side.trainer().fit(module, numbers(4))


@program(ONE, hangs_under=STOCK)
def collective_below_an_unused_head(side):
    class Centred(Heads):
        def features(self, batch):
            return self.weight * batch - MeanOverRanks.apply((self.weight * batch).mean())

    side.trainer({"bucket_cap_mb": 1e-6}, max_epochs=4).fit(module := Centred(), numbers(2))
    return module.state_dict()


@program(STOCK)
def find_unused_parameters(side):
    side.trainer({"find_unused_parameters": True}).fit(module := Heads(), numbers(4, 1))
    return module.state_dict()


@program(STOCK)
def each_rank_freezes_another_head(side):
    class Drops(Heads):
        def on_train_batch_start(self, batch, _):
            for number, head in enumerate(self.heads):
                head.requires_grad_(number == int(batch) % 2)

    side.trainer({"find_unused_parameters": True}).fit(module := Drops(), numbers(4, 1))
    return module.state_dict()


@program(STOCK)
def static_graph_with_a_layer_recomputed_twice(side):
    class Twice(Toy):
        def training_step(self, batch, _):
            value = batch.clone().requires_grad_()
            for _ in range(2):
                value = checkpoint(lambda x: x + self.weight, value, use_reentrant=True)
            return value.square().mean()

    (module := Twice()).spare = torch.nn.Linear(1, 1)
    side.trainer({"static_graph": True}).fit(module, numbers(8))
    return module.weight


@program(STOCK)
def gradient_penalty_and_a_copy_of_the_module(side):
    class Penalised(Toy):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss + 0.01 * torch.autograd.grad(loss, self.weight, create_graph=True)[0].square()

        def on_train_epoch_end(self):
            self.kept.append(copy.deepcopy(self).weight.item())

    side.trainer(accumulate_grad_batches=2).fit(module := Penalised(), numbers(12))
    return module.kept


@program(STOCK)
def local_steps_between_averagings(side):
    class Local(Toy):
        def training_step(self, batch, index):
            with self.trainer.model.no_sync() if side.ranks > 1 else torch.enable_grad():
                self.optimizers().zero_grad()
                self.manual_backward(super().training_step(batch, index))
                self.optimizers().step()

    (module := Local()).automatic_optimization = False
    side.trainer(max_epochs=1).fit(module, numbers(420, 1))
    return module.weight


@program(STOCK)
def parameters_that_are_each_ranks_own(side):
    class Queued(Toy):
        def on_train_batch_end(self, outputs, batch, _):
            self.queue.add_(batch.mean())

    (module := Queued()).queue = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
    side.trainer(max_epochs=1).fit(module, numbers(420, 1))
    return module.state_dict()
