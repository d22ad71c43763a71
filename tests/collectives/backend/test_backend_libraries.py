"""torch's training code that sits on a group gives what one process computes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

WIDTH, STEPS, RATE = 6, 4, 0.1


def setting(world):
    """Two equal models, and a batch for each step and rank."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    model = layers.to(world.device, torch.float64)
    batches = torch.randn(STEPS, world.size, 4, WIDTH, dtype=torch.float64).to(world.device)
    # A process's first step imports Dynamo and starts cuBLAS. On a busy machine that can put ranks
    # further apart than the group's timeout.
    spare = copy.deepcopy(model)
    step(spare, sgd(spare), batches[0])
    world.meet()
    return model, copy.deepcopy(model), batches


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=RATE, **options)


def step(model, optimizer, x, scale=1.0):
    optimizer.zero_grad()
    (model(x).square().mean() * scale).backward()
    optimizer.step()


def same_weights(model, alone, **tolerances):
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()), **tolerances)


def joined(world, by_initial_size, options):
    """Rank r has r + 1 batches."""
    model, alone, batches = setting(world)
    ddp, optimizer = DistributedDataParallel(model, **options), sgd(model)
    with ddp.join(divide_by_initial_world_size=by_initial_size):
        for batch in batches[: world.rank + 1]:
            step(ddp, optimizer, batch[world.rank])
    for turn in range(world.size):
        active = batches[turn, turn:]
        step(alone, sgd(alone), active, len(active) / world.size if by_initial_size else 1)
    same_weights(model, alone)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=["plain", "unused"])
@pytest.mark.parametrize("by_initial_size", [True, False])
def test_ddp_join_with_uneven_inputs(ranks, by_initial_size, options):
    ranks(joined, 3, by_initial_size, options, backend="flagline")


def ended_early(world):
    model, alone, batches = setting(world)
    ddp = DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        for batch in batches[: world.rank + 1]:
            step(ddp, sgd(model), batch[world.rank])
    step(alone, sgd(alone), batches[0])
    same_weights(model, alone)


def test_ddp_join_can_stop_every_rank(ranks):
    ranks(ended_early, 2, backend="flagline")


def hooked(world, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model, alone, batches = setting(world)
    ddp = DistributedDataParallel(model)
    if hook.isupper():
        ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    else:
        ddp.register_comm_hook(None, getattr(default_hooks, hook))
    for batch in batches:
        step(ddp, sgd(model), batch[world.rank])
        step(alone, sgd(alone), batch)
    same_weights(model, alone, rtol=0, atol=1e-12 if hook == "ALLREDUCE" else 1e-3)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS", "fp16_compress_hook"])
def test_ddp_hooks(ranks, hook):
    ranks(hooked, 2, hook, backend="flagline")


def copied(world):
    model, alone, batches = setting(world)
    ddp = copy.deepcopy(DistributedDataParallel(model))
    with ddp.no_sync():
        ddp(batches[0, world.rank]).square().mean().backward()
    ddp(batches[1, world.rank]).square().mean().backward()
    sgd(ddp).step()
    step(alone, sgd(alone), batches[:2], 2)
    same_weights(ddp, alone)
    assert ddp._get_ddp_logging_data()["backend_name"] == "flagline"


def test_a_copy_of_ddp_accumulates_and_names_its_backend(ranks):
    ranks(copied, 2, backend="flagline")


def zero(world, as_views):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, alone, batches = setting(world)
    ddp, plain = DistributedDataParallel(model), sgd(alone, momentum=0.5)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, None, as_views, lr=RATE, momentum=0.5
    )
    for batch in batches:
        step(ddp, optimizer, batch[world.rank])
        step(alone, plain, batch)
    same_weights(model, alone)
    optimizer.consolidate_state_dict(to=1)
    if world.rank == 1:
        got, expected = optimizer.state_dict()["state"], plain.state_dict()["state"]
        torch.testing.assert_close(got, expected, check_device=False)


@pytest.mark.parametrize("as_views", [False, True])
def test_zero_redundancy_optimizer(ranks, as_views):
    ranks(zero, 2, as_views, backend="flagline")


def post_local_sgd(world):
    """Step 0 shares its gradients. The others are local, and steps 1 and 3 average the weights."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, alone, batches = setting(world)
    ddp, (own, _) = DistributedDataParallel(model), dist.new_subgroups(1)
    ddp.register_comm_hook(hooks.PostLocalSGDState(None, own, 1), hooks.post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(period=2, warmup_steps=1))
    replicas = [copy.deepcopy(alone) for _ in range(world.size)]
    for turn, batch in enumerate(batches):
        step(ddp, optimizer, batch[world.rank])
        for rank, replica in enumerate(replicas):
            step(replica, sgd(replica), batch[rank] if turn else batch)
        if turn % 2:
            for weights in zip(*(replica.parameters() for replica in replicas), strict=True):
                mean = torch.stack(weights).mean(0).detach()
                for weight in weights:
                    weight.data.copy_(mean)
        same_weights(model, replicas[world.rank])


def test_post_local_sgd(ranks):
    ranks(post_local_sgd, 2, backend="flagline")


def fsdp1(world, strategy):
    from torch.distributed import fsdp

    model, alone, batches = setting(world)
    wrapper = fsdp.FullyShardedDataParallel
    sharded = wrapper(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
        device_id=world.device,
        use_orig_params=True,
    )
    optimizer, plain = sgd(sharded, momentum=0.5), sgd(alone, momentum=0.5)
    for batch in batches:
        step(sharded, optimizer, batch[world.rank])
        step(alone, plain, batch)
    torch.testing.assert_close(dict(sharded.state_dict()), dict(alone.state_dict()))


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
def test_fsdp1(ranks, strategy):
    ranks(fsdp1, 2, strategy, backend="flagline")


def pipelined(world, schedule):
    from torch.distributed import pipelining

    model, alone, batches = setting(world)
    part, reference = ([each[:2], each[2:]][world.rank] for each in (model, alone))
    stage = pipelining.PipelineStage(part, world.rank, 2, world.device)
    runner = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    for batch in batches[:2]:
        x, target = batch
        alone.zero_grad()
        part.zero_grad()
        nn.functional.mse_loss(alone(x), target).backward()
        if world.rank == 0:
            runner.step(x)
        else:
            torch.testing.assert_close(runner.step(target=target), alone(x))
        for got, expected in zip(part.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(got.grad, expected.grad)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining(ranks, schedule):
    ranks(pipelined, 2, schedule, backend="flagline")
