"""The plug-in through vLLM's own loader, groups, layers, pass manager and worker, on CPU ranks."""

import contextlib
import os
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import engines, reference
from harness.cases import expect
from harness.engines import context_of, inputs_of, logged
from harness.rmsnorm import EPS, compare, expected, make_case

import flagline
from flagline.kernels.collectives.rmsnorm.reference import add_rmsnorm

pytestmark = [pytest.mark.cpu, engines.needs("vllm")]
WIDTH = 256
# Only with this does vLLM accept a Triton that finds no GPU.
ENVIRON = engines.ENVIRON | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def run(module_ranks):
    return lambda function, size=3: module_ranks(
        function, size, environ=ENVIRON, limit=engines.LIMIT
    )


@contextlib.contextmanager
def tensor_parallel(world, **parallel_settings):
    """Starts as a vLLM worker does, and gives its group and its config."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    with set_current_vllm_config(config := VllmConfig()):
        vars(config.parallel_config).update(parallel_settings)
        parallel_state.init_distributed_environment(
            world.size, world.rank, local_rank=world.rank, backend="gloo"
        )
        try:
            parallel_state.initialize_model_parallel(world.size, backend="gloo")
            yield parallel_state.get_tp_group(), config
            world.meet()
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()


def collectives(world):
    with logged("vllm.flagline") as lines, tensor_parallel(world) as (group, _):
        from vllm import distributed

        def layer(x):
            share = distributed.tensor_model_parallel_reduce_scatter(x, 1)
            whole = distributed.tensor_model_parallel_all_gather(x, 1)
            return distributed.tensor_model_parallel_all_reduce(x), share, whole

        def as_on_a_gpu(x):
            name = group.unique_name
            share = torch.ops.vllm.reduce_scatter(x, 1, 3, name)
            return (
                torch.ops.vllm.all_reduce(x, name),
                share,
                torch.ops.vllm.all_gather(x, 1, 3, name),
            )

        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for call in (layer, compiled, as_on_a_gpu):
            for rows in (2, 700):
                xs = inputs_of(world, rows, 6, 100)
                x, total = xs[world.rank].clone(), reference.reduce(xs)
                wanted = total, total.chunk(3, 1)[world.rank], torch.cat(xs, 1), xs[world.rank]
                compare(world, (*call(x), x), wanted, f"{call.__name__}, {rows} rows")
        context = context_of(group.unique_name)
    assert context.closed
    assert len(lines) == (world.rank == 0)
    assert all("Flagline serves group tp:" in line and "3 ranks" in line for line in lines)


def test_the_collectives_give_new_tensors_with_flaglines_bits(run):
    run(collectives)


def others_stay(world):
    apart = mock.patch.dict(os.environ, FLAGLINE_HOST_ID=str(world.rank))
    with apart, logged("vllm.flagline") as lines, tensor_parallel(world) as (group, _):
        from vllm.distributed import parallel_state

        pipeline = parallel_state.init_model_parallel_group([[0, 1]], 0, "gloo", group_name="pp")
        for each in (group, pipeline):
            assert type(each.device_communicator).__name__ == "CpuCommunicator"
            assert each.all_reduce(torch.ones(3)).tolist() == [2.0] * 3
    assert len(lines) == (world.rank == 0)
    assert all("leaves group tp:" in line and "on one host" in line for line in lines)


def test_other_groups_and_one_across_hosts_stay_vllms(run):
    run(others_stay, 2)


def norm_layers(weight):
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    layers = RMSNorm(WIDTH, EPS), GemmaRMSNorm(WIDTH, EPS)
    for layer in layers:
        layer.weight.data = weight.clone()
    return layers


def eager_norms(world):
    with tensor_parallel(world), torch.inference_mode():
        from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemma_module
        from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

        xs, residual, weight = make_case(world, (9, WIDTH), torch.bfloat16)
        x, total, (plain, gemma) = xs[world.rank], reference.reduce(xs), norm_layers(weight)
        got = fused_allreduce_rms_norm(x, residual, plain)
        compare(world, got, expected(xs, residual, weight, False), "plain")
        traced = torch.compile(fused_allreduce_rms_norm, fullgraph=True, backend="aot_eager")
        compare(world, traced(x, residual, plain), got, "compiled")
        got = fused_allreduce_rms_norm(x, None, plain)
        compare(world, got, expected(xs, torch.zeros_like(x), weight, False), "no residual")
        got = gemma_module.fused_allreduce_gemma_rms_norm(x, residual, gemma)
        compare(world, got, add_rmsnorm(total, residual, weight, EPS, 1.0), "Gemma's")
        torch.testing.assert_close(got, gemma(total, residual), rtol=0.02, atol=1e-3)

        plain.weight.data = weight.float()  # which the fused kernel does not take
        got = fused_allreduce_rms_norm(x, residual.clone(), plain)
        compare(world, got, plain(total.clone(), residual.clone()), "unfused")


def test_models_that_fuse_by_hand_get_flaglines_norm(run):
    run(eager_norms)


def overlapped(world):
    settings = {"enable_dbo": True, "dbo_schedule": "all-reduce-overlap"}
    with logged("vllm.flagline") as lines, tensor_parallel(world, **settings), torch.no_grad():
        from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm
        from vllm.v1.worker import ubatching

        xs, residual, weight = make_case(world, (9, WIDTH), torch.bfloat16)
        plain = norm_layers(weight)[0]
        with mock.patch.object(ubatching, "dbo_yield_and_switch_from_comm_to_compute") as turns:
            got = fused_allreduce_rms_norm(xs[world.rank], residual.clone(), plain)
        compare(world, got, plain(reference.reduce(xs), residual), "unfused")
        assert turns.call_count == 1
    assert ["RMSNorm nowhere" in line for line in lines] == [True] * (world.rank == 0)


def test_microbatches_that_overlap_their_sums_still_take_turns(run):
    run(overlapped)


def cache_keys(world):
    from vllm import envs

    def key_of_a_start(**variables):
        with mock.patch.dict(os.environ, variables), tensor_parallel(world):
            return envs.compile_factors()

    left = key_of_a_start(FLAGLINE_HOST_ID=str(world.rank))
    store = dist.PrefixStore("again", world._store)  # gloo would read the old addresses
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    served = key_of_a_start()
    assert left["FLAGLINE_SERVING"] == "1"
    assert served != left


def test_a_group_that_is_left_to_vllm_has_another_compile_cache(fresh_ranks):
    fresh_ranks(cache_keys, 2, environ=ENVIRON, limit=engines.LIMIT)


def own_kernel(world):
    with logged("vllm.flagline") as lines, tensor_parallel(world) as (group, _):
        from torch._C._distributed_c10d import _SymmetricMemory
        from torch.distributed import _symmetric_memory

        for call in (_SymmetricMemory.rendezvous, _symmetric_memory.rendezvous):
            with contextlib.suppress(RuntimeError):  # a CPU has no symmetric memory
                call(torch.ones(4), group.cpu_group.group_name)
    (warning,) = [line for line in lines if "bypasses" in line]
    assert "in own_kernel" in warning


def test_a_models_own_collective_kernel_is_named_once(run):
    run(own_kernel, 2)


def compiled_norms(world):
    with tensor_parallel(world) as (group, config), torch.inference_mode():
        from torch._dynamo.backends.common import aot_autograd
        from torch._inductor.decomposition import select_decomp_table
        from vllm import ir
        from vllm.compilation.passes.inductor_pass import pass_context
        from vllm.compilation.passes.pass_manager import PostGradPassManager
        from vllm.config.utils import Range

        manager, targets = PostGradPassManager(), []
        manager.configure(config)
        manager.fix_functionalization = lambda graph: None  # it needs vLLM's CUDA extension

        def after_the_passes(module, _):
            with pass_context(Range(1, 1 << 20)):
                manager(module.graph)
            module.graph.lint()
            module.recompile()
            targets[:] = [str(node.target) for node in module.graph.nodes]
            return module

        def check(name, function, wanted, fused):
            backend = aot_autograd(
                fw_compiler=after_the_passes, decompositions=select_decomp_table()
            )
            with ir.enable_torch_wrap(True):
                got = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)(x, r)
            assert targets.count("flagline.all_reduce_rmsnorm.default") == fused, (name, targets)
            assert sum("all_reduce.default" in each for each in targets) == 1 - fused, name
            if fused:
                compare(world, got, wanted, name)
            else:
                torch.testing.assert_close(got, wanted, rtol=0.02, atol=1e-3)

        xs, r, w = make_case(world, (9, WIDTH), torch.bfloat16)
        x, total, (_, gemma) = xs[world.rank], reference.reduce(xs), norm_layers(w)
        plain, zeros = expected(xs, r, w, False), torch.zeros_like(x)
        add_norm, name = ir.ops.fused_add_rms_norm, group.unique_name

        def first_layer(x, _):
            total = group.all_reduce(x)
            return ir.ops.rms_norm(total, w, EPS), total

        def sum_used_twice(x, r):
            total = group.all_reduce(x)
            return add_norm(total, r, w, EPS)[0], total

        check("traced", lambda x, r: add_norm(group.all_reduce(x), r, w, EPS), plain, 1)
        check("GPU", lambda x, r: add_norm(torch.ops.vllm.all_reduce(x, name), r, w, EPS), plain, 1)
        check("swapped", lambda x, r: add_norm(r, group.all_reduce(x), w, EPS), plain, 1)
        check("first layer", first_layer, expected(xs, zeros, w, False), 1)
        offset = add_rmsnorm(total, r, w, EPS, 1.0)
        check("Gemma", lambda x, r: gemma.forward_native(group.all_reduce(x), r), offset, 1)
        check("used twice", sum_used_twice, (plain[0], total), 0)
        part = add_norm(total, r, w, EPS, 64)
        check("part of a row", lambda x, r: add_norm(group.all_reduce(x), r, w, EPS, 64), part, 0)


def test_the_compile_pass_fuses_each_pattern_and_no_other(run):
    run(compiled_norms)


def through_inductor(world):
    """The pass's nodes lack what tracing records, and Inductor must lower them all the same."""
    with tensor_parallel(world) as (group, config), torch.inference_mode():
        from vllm import ir
        from vllm.compilation.passes.inductor_pass import pass_context
        from vllm.compilation.passes.ir.inplace_functionalization import (
            VllmIRInplaceFunctionalizationPass,
        )
        from vllm.compilation.passes.pass_manager import PostGradPassManager
        from vllm.config.utils import Range

        manager = PostGradPassManager()
        manager.configure(config)
        options = {
            "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
            "post_grad_custom_post_pass": manager,
            "fx_graph_cache": False,
        }
        weight = make_case(world, (1, WIDTH), torch.bfloat16)[2]
        norm, name = norm_layers(weight)[0], group.unique_name

        def model(x, y):
            residual = torch.ops.vllm.all_reduce(x, name)
            first = norm.forward_native(residual)
            return first, *norm.forward_native(torch.ops.vllm.all_reduce(y, name), residual)

        fast, context = torch.compile(model, fullgraph=True, options=options), context_of(name)
        for rows in (9, 40):
            xs, ys = inputs_of(world, rows, WIDTH), inputs_of(world, rows, WIDTH)
            x, y = xs[world.rank].clone(), ys[world.rank].clone()
            for each in (x, y):
                torch._dynamo.mark_dynamic(each, 0)
            with (
                pass_context(Range(1, 1 << 20)),
                ir.enable_torch_wrap(True),
                # It needs vLLM's CUDA extension.
                mock.patch.object(type(manager.fix_functionalization), "__call__"),
                mock.patch.object(context, "run", wraps=context.run) as calls,
            ):
                got = fast(x, y)
            first, total = expected(xs, torch.zeros_like(x), weight, False)
            compare(world, got, (first, *expected(ys, total, weight, False)), f"{rows} rows")
            names = [call.args[0].name for call in calls.call_args_list]
            assert (names.count("all_reduce_rmsnorm"), names.count("all_reduce")) == (2, 0), names


def test_inductor_compiles_vllms_norm_layers_to_the_fused_call(run):
    run(through_inductor, 2)


def batch_invariant(world):
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        compiled_norms(world)


def test_the_pass_stays_on_in_batch_invariant_mode(run):
    run(batch_invariant, 2)


def sleep(world):
    with tensor_parallel(world) as (group, _):
        from vllm.distributed import parallel_state

        for stop, start in (
            ("suspend_device_comms", "resume_device_comms"),
            ("checkpoint_prepare_distributed_state", "checkpoint_restore_distributed_state"),
        ):
            with mock.patch.object(torch.accelerator, "synchronize"):
                getattr(parallel_state, stop)()
                with pytest.raises(ValueError, match="suspended"):
                    group.all_reduce(torch.ones(2))
                getattr(parallel_state, start)()
            xs = inputs_of(world, 50)
            expect(world, group.all_reduce(xs[world.rank]), reference.reduce(xs), start)


def test_sleep_and_checkpoints_suspend_and_waking_resumes(run):
    run(sleep, 2)


def stuck_worker(world):
    """As in a replayed graph, the call that fails does not raise in the step."""
    quick = mock.patch.dict(os.environ, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="1")
    with quick, tensor_parallel(world) as (group, _):
        from vllm.v1.outputs import AsyncModelRunnerOutput
        from vllm.v1.worker.gpu_worker import Worker

        class Tokens(AsyncModelRunnerOutput):
            get_kv_connector_output = None

            def get_output(self):
                with contextlib.suppress(flagline.CollectiveError):
                    group.all_reduce(torch.ones(2))

        worker = mock.MagicMock(
            model_runner=types.SimpleNamespace(sample_tokens=lambda _: Tokens())
        )
        worker.iteration_timer = None
        tokens = Worker.sample_tokens(worker, None)
        world.meet()
        if world.rank == 0:
            began = time.monotonic()
            with pytest.raises(flagline.CollectiveError, match=r"0\.8 s waiting for rank 1"):
                tokens.get_output()
            assert time.monotonic() - began < world.timeout / 2
            with pytest.raises(flagline.CollectiveError, match="rank 1"):
                Worker.sample_tokens(worker, None)
        world.meet()
        with contextlib.suppress(flagline.CollectiveError):
            context_of(group.unique_name).close()


def test_a_stuck_worker_is_named_before_vllms_own_timeout(run):
    run(stuck_worker, 2)


def off_then_moved(world):
    from vllm import plugins
    from vllm.distributed.parallel_state import GroupCoordinator

    stock = GroupCoordinator.__init__
    with mock.patch.dict(os.environ, FLAGLINE_SERVING="0", FLAGLINE_MAX_SMS="bad"):
        with tensor_parallel(world) as (group, _):
            assert type(group.device_communicator).__name__ == "CpuCommunicator"
        assert GroupCoordinator.__init__ is stock

    plugins.plugins_loaded = False
    with mock.patch.dict(os.environ, FLAGLINE_MAX_SMS="bad"):  # noqa: SIM117
        with pytest.raises(ValueError, match="FLAGLINE_MAX_SMS='bad'"):
            plugins.load_general_plugins()

    plugins.plugins_loaded = False
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gather = lambda self, tensor, dim: None
    store = dist.PrefixStore("again", world._store)  # gloo would read the old addresses
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    words = r"vllm 0\.\d+.*all_gather has no parameter 'input_'.*tried with vllm"
    with pytest.raises(RuntimeError, match=words), tensor_parallel(world):
        pass


def test_it_does_nothing_when_off_and_stops_the_server_when_it_cannot_work(fresh_ranks):
    fresh_ranks(off_then_moved, 2, environ=ENVIRON, limit=engines.LIMIT)
