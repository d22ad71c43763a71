"""sparse_decode's interface, pack_kv, and what only a compiler or a GPU can show."""

import ctypes
import itertools
import math
import random
from unittest import mock

import pytest
import torch
from emulation import needs_compiler
from harness.attention import (
    E4M3,
    KERNELS,
    VARIANTS,
    check,
    keys_of,
    make_cache,
    make_problem,
    moved,
    with_options,
)
from harness.kernels import (
    ALL_RIGHT,
    assert_compile_cleanly,
    assert_same_bits,
    assert_sanitizer_is_clean,
)
from harness.replay import emulated_replay, launches_from_python

from flagline.kernels.attention import blocks, jobs, launchers, ops, pack_kv, sparse_decode
from flagline.kernels.runtime import jit

ROW_BYTES = {("scaled", 576): 656, ("scaled", 512): 528, ("raw", 576): 576, ("raw", 512): 512}


@pytest.mark.parametrize(("kv_format", "width"), ROW_BYTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_rows_hold_the_keys(kv_format, width, dtype):
    torch.manual_seed(0)
    keys = torch.randn(width, 3, 2).to(dtype).permute(2, 1, 0)
    keys[0, 0] = 0
    kv = pack_kv(keys, kv_format=kv_format)
    assert (kv.dtype, kv.shape) == (torch.uint8, (2, 3, ROW_BYTES[kv_format, width]))
    assert kv.is_contiguous()
    back = keys_of(kv.flatten(0, 1), kv_format).view(keys.shape)
    torch.testing.assert_close(back.float(), keys.float(), rtol=1 / 15, atol=2**-10)
    assert torch.equal(pack_kv(keys[1, 2], kv_format=kv_format), kv[1, 2])
    assert pack_kv(keys[:0], kv_format=kv_format).shape == (0, *kv.shape[1:])


def test_the_bytes_of_a_scaled_row():
    keys = torch.tensor([448.0, -224, 1792, 3, 0.5]).repeat_interleave(128)[:576]
    row = pack_kv(keys, kv_format="scaled", power_of_two=True)
    assert row[:512:128].view(E4M3).tolist() == [448, -448, 448, 384]
    assert row[512:528].view(torch.float32).tolist() == [1, 0.5, 4, 2**-7]
    assert row[528:].view(torch.bfloat16).tolist() == [0.5] * 64


@pytest.mark.parametrize(("size", "page_bytes"), [(1, 1152), (2, 1728), (64, 37440), (256, 149760)])
def test_packed_v4_pages_hold_the_keys(size, page_bytes):
    torch.manual_seed(0)
    keys = torch.randn(512, size, 3).permute(2, 1, 0)
    kv = pack_kv(keys, kv_format="v4")
    assert (kv.dtype, kv.shape, kv.stride(0)) == (torch.uint8, (3, size, 584), page_bytes)
    back = keys_of(kv, "v4").view(keys.shape)
    torch.testing.assert_close(back.float(), keys, rtol=1 / 15, atol=2**-10)
    assert torch.equal(pack_kv(keys[:, :, None], kv_format="v4"), kv[:, :, None])
    assert pack_kv(keys[:0], kv_format="v4").shape == (0, size, 584)


def test_the_bytes_of_a_v4_page():
    runs = torch.tensor([448.0, -224, 1792, 3, 449, 0, 7, 0.5]).repeat_interleave(64)
    page = pack_kv(torch.stack([runs, 2 * runs])[None], kv_format="v4").flatten()
    assert page[:448:64].view(E4M3).tolist() == [448, -448, 448, 384, 224, 0, 448]
    assert page[448:576].view(torch.bfloat16).tolist() == [0.5] * 64
    assert page[1024:1152].view(torch.bfloat16).tolist() == [1] * 64
    assert page[1152:1160].tolist() == [127, 126, 129, 120, 128, 105, 121, 0]
    assert page[1160:].tolist() == [128, 127, 130, 121, 129, 105, 122, 0]


def test_raw_rows_saturate_and_keep_nan():
    keys = torch.tensor([1e9, -math.inf, math.nan, 1]).repeat(128)
    values = pack_kv(keys, kv_format="raw").view(E4M3).float()
    assert values[[0, 1, 3]].tolist() == [448, -448, 1] and values[2].isnan()


def test_pack_kv_refuses_bad_arguments():
    with pytest.raises(ValueError, match=r"576 or 512 columns, not shape \[2, 640\]"):
        pack_kv(torch.ones(2, 640), kv_format="raw")
    with pytest.raises(ValueError, match="power_of_two needs kv_format='scaled'"):
        pack_kv(torch.ones(512), kv_format="raw", power_of_two=True)
    with pytest.raises(
        ValueError, match=r"'v4' cache must have 512 columns, not shape \[1, 2, 576"
    ):
        pack_kv(torch.ones(1, 2, 576), kv_format="v4")
    with pytest.raises(ValueError, match=r"keys must be \[pages, tokens, 512\].*\[2, 512\]"):
        pack_kv(torch.ones(2, 512), kv_format="v4")
    with pytest.raises(TypeError, match="dtype of keys"):
        pack_kv(torch.ones(512).int(), kv_format="raw")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", torch.Tensor.half, TypeError, "q must be torch.bfloat16, not torch.float16"),
        ("q", lambda q: q[0], ValueError, r"q must be \[rows, heads, width\].*\[8, 576\]"),
        ("q", lambda q: q[..., :320], ValueError, r"576 or 512, not shape \[2, 8, 320\]"),
        ("q", lambda q: q[..., :512], ValueError, "has 528 bytes a token for q of width 512"),
        ("kv", torch.Tensor.bfloat16, TypeError, "dtype of kv"),
        ("kv", lambda kv: kv.view(5, 30, 2, -1), ValueError, r"not shape \[5, 30, 2, 656\]"),
        ("kv", lambda kv: kv.to("meta"), ValueError, "kv must be on cpu with q, not meta"),
        ("kv", lambda kv: kv[:1].expand(2**31, -1), ValueError, "at most 2147483647 tokens"),
        ("indices", torch.Tensor.float, TypeError, "dtype of indices"),
        ("indices", torch.Tensor.tolist, TypeError, "indices must be a tensor, not list"),
        ("indices", lambda x: x[:1], ValueError, r"indices must have shape \[2\].*not \[1, 70\]"),
        ("indices", lambda x: x.view(2, 2, 35), ValueError, r"not \[2, 2, 35\]"),
        ("indices", lambda x: x.to("meta"), ValueError, "indices must be on cpu"),
        ("scale", lambda _: math.nan, ValueError, "scale must be finite, not nan"),
        ("scale", torch.tensor, TypeError, "scale must be a Python number, not Tensor"),
        ("kv_format", lambda _: "V32", ValueError, "'raw', 'scaled' or 'v4', not 'V32'"),
        ("kv_format", lambda _: "raw", ValueError, "a 'raw' cache has 576 bytes a token"),
        ("kv_format", lambda _: "v4", ValueError, r"needs a width of 512, not shape \[2, 8, 576"),
        ("sink", torch.Tensor.double, TypeError, "sink must be torch.float32, not torch.float64"),
        ("sink", lambda x: x[1:], ValueError, r"sink must have shape \[8\].*not \[7\]"),
        ("sink", lambda x: x.to("meta"), ValueError, "sink must be on cpu"),
        ("lengths", torch.Tensor.tolist, TypeError, "lengths must be a tensor, not list"),
        ("lengths", lambda x: x[:, None], ValueError, r"must have shape \[2\] .*not \[2, 1\]"),
        ("lengths", lambda x: x.to("meta"), ValueError, "lengths must be on cpu"),
        ("extra_kv", lambda _: None, ValueError, "not only extra_indices and extra_lengths"),
        ("extra_kv", lambda kv: kv[:, :584], ValueError, r"but extra_kv has shape \[40, 584\]"),
        ("extra_indices", lambda _: None, ValueError, "not only extra_kv and extra_lengths"),
        ("extra_indices", lambda x: x[:1], ValueError, r"extra_indices must have shape \[2\]"),
        ("extra_indices", lambda x: x[:, :1].expand(2, 2**31 - 70), ValueError, "not 2147483648"),
        ("extra_lengths", torch.Tensor.float, TypeError, "dtype of extra_lengths"),
        ("value_dim", lambda _: 576, ValueError, "576 must be an integer from 1 to 512"),
    ],
)
def test_bad_arguments_are_refused(name, change, error, message):
    arguments = with_options(make_problem("cpu", 2, 8, 70))._asdict()
    with pytest.raises(error, match=message):
        sparse_decode(**{**arguments, name: change(arguments.get(name))})


def test_a_v4_cache_must_have_pages():
    problem = make_problem("cpu", 1, 8, 70, "v4", 512)
    with pytest.raises(ValueError, match=r"kv must be \[pages, tokens, bytes\].*\[20, 584\]"):
        problem._replace(kv=problem.kv[0]).solve()


def test_a_narrower_value_is_the_leading_columns():
    problem = make_problem("cpu", 2, 8, 70)
    out, lse = problem.solve()
    assert_same_bits(sparse_decode(**problem._asdict(), value_dim=256), (out[..., :256], lse), "")


def test_the_operator_is_well_formed():
    v4 = with_options(make_problem("cpu", 2, 8, 70, "v4", 512))
    torch.library.opcheck(ops.sparse_decode, tuple(make_problem("cpu", 2, 8, 70)))
    torch.library.opcheck(ops.sparse_decode, tuple(v4))


def compile_whole(device, backend):
    def step(keys, q, indices, scale):
        kv = pack_kv(keys, kv_format="scaled").view(5, -1, 1, 656)
        return sparse_decode(q[:, None], kv, indices[:, None], scale=scale, kv_format="scaled")

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    keys = torch.randn(300, 576, device=device)
    for rows, top_k, scale in ((2, 70, 0.1), (3, 131, 0.2)):  # the second has symbolic sizes
        problem = make_problem(device, rows, 8, top_k)
        arguments = keys, problem.q, problem.indices, scale
        assert_same_bits(compiled(*arguments), step(*arguments), f"{rows} rows")

    def v4_step(keys, problem):
        return problem._replace(kv=pack_kv(keys, kv_format="v4")).solve()

    compiled = torch.compile(v4_step, fullgraph=True, backend=backend)
    for rows, pages in ((2, 5), (3, 6)):
        keys = torch.randn(pages, 64, 512, device=device)
        arguments = keys, with_options(make_problem(device, rows, 8, 70, "v4", 512))
        assert_same_bits(compiled(*arguments), v4_step(*arguments), f"V4, {rows} rows")


def test_it_compiles_as_one_graph():
    compile_whole("cpu", "aot_eager")


def repeat_a_call(device):
    """Each kernel, split or not. Every tensor of the second call is new, and has other values."""
    for heads, top_k in ((8, 10), (16, 700), (24, 10), (24, 700)):
        first = with_options(make_problem(device, 1, heads, top_k, "v4", 512), 3)
        second = with_options(first._replace(q=-first.q, indices=first.indices // 2), 3)
        second = second._replace(kv=moved(make_cache(300, "v4", 512), device))
        first.solve()
        with launches_from_python() as spy:
            check(second)
        assert not spy.called


@needs_compiler
def test_a_repeated_call_is_replayed():
    with emulated_replay():
        repeat_a_call("cpu")


def test_the_kernels_compile_cleanly():
    partials = {
        block.kernel(width, kv_format, options)
        for block in (blocks.WIDE, *blocks.NARROW)
        for kv_format, width in VARIANTS
        for options in (False, True)
    }
    names = "few", "many", "spread"
    combines = itertools.starmap(launchers.combine_kernel, itertools.product(names, (False, True)))
    assert_compile_cleanly([*partials, *combines])


@pytest.fixture
def launches():
    """The launcher sees an H100, and its launches are only recorded."""
    with (
        mock.patch.object(jit, "gpu", return_value=jit.Gpu("H100", (9, 0), 132)),
        mock.patch.object(launchers.tensor_map, "encode", return_value=(ctypes.c_uint8 * 128)()),
        mock.patch.object(jit, "launch") as launch,
    ):
        yield launch.call_args_list


def test_32768_rows_need_no_workspace(launches):
    q = torch.empty(32768, 64, 576, dtype=torch.bfloat16, device="meta")
    kv, indices = q.new_empty(100, 656, dtype=torch.uint8), q.new_empty(32768, 2051).int()
    launchers.sparse_decode(q, kv, indices, 1.0, "scaled")
    ((_, _, grid, job),) = [call.args for call in launches]
    assert (grid, job.work.groups, job.work.summaries) == (32768, 1, None)


@pytest.mark.parametrize(("rows", "heads"), [(0, 8), (2, 0)])
def test_no_queries_launch_nothing(launches, rows, heads):
    problem = make_problem("cpu", rows, heads, 70)
    for out, lse in (problem.solve(), launchers.sparse_decode(*problem)):
        assert (out.shape, lse.shape) == ((rows, heads, 512), (rows, heads))
    assert not launches


def test_an_unaligned_cache_is_refused_and_not_copied(launches):
    q, kv, indices = make_problem("cpu", 1, 8, 70)[:3]
    shifted, spread = kv.flatten()[8:-648].view(-1, 656), kv.new_empty(300, 664)[:, :656]
    for bad in (shifted, spread, kv.T.contiguous().T):
        with pytest.raises(ValueError, match="contiguous, aligned to 16 bytes"):
            launchers.sparse_decode(q, bad, indices, 1.0, "scaled")
    assert not launches


def test_v4_pages_must_be_whole_and_aligned(launches):
    problem = with_options(make_problem("cpu", 1, 8, 70, "v4", 512, page_size=3))
    for bad in (problem.kv.contiguous(), problem.kv[:, ::2], problem.kv[:, 1:]):
        with pytest.raises(
            ValueError, match="each page of extra_kv must be contiguous and aligned"
        ):
            launchers.sparse_decode(*problem._replace(extra_kv=bad))
    assert not launches


@pytest.mark.parametrize(("heads", "block"), [(1, 8), (8, 8), (9, 16), (16, 16), (17, None)])
def test_the_heads_choose_the_kernel(launches, heads, block):
    launchers.sparse_decode(*make_problem("cpu", 1, heads, 70), groups=1)
    kernel, wide = launches[0].args[1], block is None
    macros = dict(kernel.source.defines)
    assert kernel.name == ("sparse_wide" if wide else "sparse_narrow")
    assert macros["FLAGLINE_OPTIONS"] == "false" if wide else macros["FLAGLINE_HEADS"] == str(block)


def test_a_forced_block_must_hold_the_heads(launches):
    with pytest.raises(ValueError, match="takes at most 8 heads, not 9"):
        launchers.sparse_decode(*make_problem("cpu", 1, 9, 70), block=blocks.NARROW[0])


def test_another_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(jit, "gpu", lambda device: jit.Gpu("A100", (8, 0), 108))
    with pytest.raises(RuntimeError, match=r"A100 has compute capability 8\.0; sparse_decode"):
        launchers.sparse_decode(*make_problem("cpu", 1, 8, 70))


def test_an_index_finds_its_page():
    draw, last = random.Random(0), 2**31 - 1
    for size in (*range(1, 300), last, 2**30 + 1, *(draw.randint(1, last) for _ in range(300))):
        multiplier, shift = jobs.reciprocal(size)
        assert multiplier < 2**32
        for index in (0, size - 1, size, last // size * size - 1, last // size * size, last):
            assert index * multiplier >> shift == index // size


def run_real_sizes(device):
    """From a group for each tile to one group in several waves, by each rule."""
    shapes = [(8, 1), (8, 24), (64, 8), (64, 48), (128, 70), (16, 300), (16, 128), (8, 128)]
    for (heads, rows), variant in zip(shapes, itertools.cycle(VARIANTS)):
        problem = make_problem(device, rows, heads, 2051, *variant, tokens=20000)
        for rule in launchers.Rule:
            check(problem, launchers.sparse_decode(*problem, groups=rule))
        check(with_options(problem, 512))


def replay_a_graph(device):
    for rows, heads, v4 in itertools.product((8, 48, 200), (16, 64), (False, True)):
        problem = make_problem(device, rows, heads, 2051, *VARIANTS[-1 if v4 else 0])
        problem = with_options(problem) if v4 else problem
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = problem.solve()
        for _ in range(20):
            problem.q.normal_()
            problem.indices.random_(-50, 350)
            if v4:
                problem.lengths.random_(-50, 2100)
            graph.replay()
            assert_same_bits(results, problem.solve(), f"a replay of {rows} rows")
        check(problem, results)


def run_32768_rows(device):
    """The output passes 2^31 bytes. Only the last two rows have valid tokens."""
    end = make_problem(device, 2, 72, 131)
    q, indices = end.q.new_ones(32768, 72, 576), end.indices.new_full((32768, 131), -1)
    q[-2:], indices[-2:] = end.q, end.indices
    torch.cuda.reset_peak_memory_stats()
    out, lse = end._replace(q=q, indices=indices).solve()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
    check(end, (out[-2:], lse[-2:]))
    assert not out[:-2].any() and (lse[:-2] == math.inf).all()


def pack_like_the_cpu(device):
    for kv_format, width in VARIANTS:
        keys = torch.randn(3, 70, width) * 100
        got = pack_kv(keys.to(device), kv_format=kv_format)
        assert got.stride() == pack_kv(keys, kv_format=kv_format).stride()
        assert_same_bits([got], [pack_kv(keys, kv_format=kv_format)], f"{kv_format}, {width}")


def compile_with_inductor(device):
    compile_whole(device, "inductor")


def run_on_a_gpu(world, case):
    case(world.device)
    torch.cuda.empty_cache()


@pytest.mark.cuda
@pytest.mark.parametrize(
    "case",
    [
        run_real_sizes,
        replay_a_graph,
        repeat_a_call,
        run_32768_rows,
        pack_like_the_cpu,
        compile_with_inductor,
    ],
)
def test_on_a_gpu(ranks, case):
    ranks(run_on_a_gpu, 1, case, backend=None)


@pytest.mark.sanitizer
@pytest.mark.cuda
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_is_clean(tool):
    assert_sanitizer_is_clean(tool, __file__)


def run_under_the_sanitizer(device):
    """The host does the rest, since the tools are slow to instrument torch's kernels."""
    variants = [*VARIANTS, ("scaled", 576)]
    shapes = zip(variants, (72, 8, 64, 3, 16, 16), (1, 2, 6, 1, 2, 1), strict=True)
    for (variant, heads, groups), block in itertools.product(shapes, KERNELS.values()):
        plain = make_problem("cpu", 2, heads, 323, *variant)
        plain.indices[0, :4] = torch.tensor([-1, 300, 0, 299])
        for problem in (plain, with_options(plain)):
            there = problem.map(lambda x: moved(x, device))
            results = launchers.sparse_decode(*there, groups=groups, block=block)
            check(problem, [x.cpu() for x in results])


if __name__ == "__main__":
    run_under_the_sanitizer("cuda")
    print(ALL_RIGHT)
