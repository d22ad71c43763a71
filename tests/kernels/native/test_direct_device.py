"""Which tensors the launch paths take as they are."""

import pytest
import torch

from flagline.kernels.native._native import direct_device
from flagline.kernels.runtime import torch_internals


class Subclass(torch.Tensor):
    pass


def freed(x, start):
    view = x.flatten()[start:]
    x.untyped_storage().resize_(0)
    return view


DIRECT = {
    "plain": lambda x: x,
    "rows": lambda x: x[1:3],
    "scalar": lambda x: x[1, 1],
    "any stride in a dimension of one": lambda x: x[:1].T,
    "complex": lambda x: torch.complex(x, x),
    "parameter": torch.nn.Parameter,
    "inference": torch.inference_mode()(torch.clone),
}
INDIRECT = {
    "transposed": lambda x: x.T,
    "column": lambda x: x[:, 1],
    "expanded": lambda x: x[0, :1].expand(4),
    "channels last": lambda x: x.view(1, 4, 2, 2).to(memory_format=torch.channels_last),
    "empty": lambda x: x[:0],
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag[0, :1],
    "freed": lambda x: freed(x, 0),
    "freed, with an offset": lambda x: freed(x, 2),
    "subclass": lambda x: x.as_subclass(Subclass),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x, x]),
    "functional": torch._to_functional_tensor,
    "array": lambda x: x.cpu().numpy(),
}


def direct(world, name):
    x = torch.ones(4, 4, device=world.device)
    assert direct_device(DIRECT[name](x)) == x.get_device()


@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_tensor_gives_its_device(ranks, name):
    ranks(direct, 1, name, backend=None)


def indirect(world, name):
    assert direct_device(INDIRECT[name](torch.ones(4, 4, device=world.device))) is None


@pytest.mark.parametrize("name", INDIRECT)
def test_any_other_gives_none(ranks, name):
    ranks(indirect, 1, name, backend=None)


def wrapped(world):
    def total(wrapper):
        assert direct_device(wrapper) is None
        return wrapper.sum()

    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(total)(torch.ones(4, 4, device=world.device))


def test_a_wrapper_of_torch_func_gives_none(ranks):
    ranks(wrapped, 1, backend=None)


def pinned(world):
    assert direct_device(torch.ones(4).pin_memory()) == -1


@pytest.mark.cuda
def test_pinned_memory_is_the_cpus(ranks):
    ranks(pinned, 1, backend=None)


def lazy(world):
    x = torch.ones(4, device=world.device)
    clone = torch._lazy_clone(x)
    assert direct_device(clone) == x.get_device()
    assert not torch_internals.is_copy_on_write(clone)


def test_a_lazy_clone_gets_memory_of_its_own(ranks):
    """A call would otherwise write to the original too."""
    ranks(lazy, 1, backend=None)


def test_ctrl_c_is_not_taken_for_a_refusal():
    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            raise KeyboardInterrupt

    x = torch.ones(4)
    with pytest.raises(KeyboardInterrupt), Interrupting():
        direct_device(x)
