"""The recipes of docs/reference/frameworks.md, as they stand, train the same weights as on gloo.

Run with `-m frameworks`. Each script is a recipe between the lines that a user already has.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from harness.launchers import ROOT, run

pytestmark = [pytest.mark.frameworks, pytest.mark.cpu]

PAGE = (ROOT / "docs/reference/frameworks.md").read_text(encoding="utf-8")
# torchrun takes its options from these too, so the page's command stays on loopback.
LOOPBACK = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}

START = """
import os
import torch

rank = int(os.environ["RANK"])
torch.manual_seed(0)
rows = torch.randn(16, 8)
groups = {}

def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])

def small_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
"""

END = """
import torch.distributed as dist

groups["default"] = dist.group.WORLD
groups["new"] = dist.new_group()
backends = {name: str(dist.get_backend(group)) for name, group in groups.items()}
classes = {name: type(group).__name__ for name, group in groups.items()}
torch.save((first, last, backends, classes), f"{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def block(language, text):
    return re.search(rf"^```{language}\n(.*?)^```", text, re.M | re.S)[1]


def train(folder, command, script):
    folder.mkdir()
    (folder / "train.py").write_text(START + script + END)
    run(
        ["env", "-C", str(folder), *shlex.split(command)],
        limit=400,  # DeepSpeed compiles an extension in its first run
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        CUDA_VISIBLE_DEVICES="",
        DS_ACCELERATOR="cpu",
        HF_HUB_OFFLINE="1",
        **LOOPBACK,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def check(folder, heading, before, after):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    recipe, command = block("python", section), block("sh", section)
    on_gloo = recipe.replace('"flagline"', '"gloo"').replace(
        "flagline.init()", 'torch.distributed.init_process_group("gloo")'
    )
    ours = train(folder / "ours", command, before + recipe + after)
    theirs = train(folder / "theirs", command, before + on_gloo + after)
    for mine, reference in zip(ours, theirs, strict=True):
        first, last, backends, classes = mine
        _, expected, reference_backends, _ = reference
        assert backends == dict.fromkeys(backends, "flagline")
        assert classes == dict.fromkeys(backends, "FlaglineGroup")
        assert reference_backends == dict.fromkeys(backends, "gloo")
        assert (last - first).abs().max() > 1e-3, "the weights were not trained"
        torch.testing.assert_close(last, expected)


def test_hugging_face_trainer(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    before = """
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
))
dataset = [{"input_ids": text, "labels": text} for text in torch.randint(32, (16, 8))]
options = dict(
    output_dir="out", use_cpu=True, max_steps=4, per_device_train_batch_size=2, optim="sgd",
    learning_rate=0.1, logging_steps=1, save_steps=2, report_to="none",
)
first = weights(model)
"""
    after = """
trainer.evaluate(dataset)
groups["ddp"] = trainer.model_wrapped.process_group
last = weights(model)
"""
    check(tmp_path, "Hugging Face Trainer", before, after)


def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    before = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def training_step(self, batch):
        groups["ddp"] = self.trainer.strategy.model.process_group
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", (self.layers(batch) - batch).square().mean(), sync_dist=True)

    def val_dataloader(self):
        return loader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

model, loader = Model(), torch.utils.data.DataLoader(rows, batch_size=2)
options = dict(accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False)
first = weights(model)
"""
    check(tmp_path, "Lightning", before, "last = weights(model)\n")


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed(tmp_path, stage):
    pytest.importorskip("deepspeed")
    # With so large an eps, Adam's steps show a gradient that has the wrong scale.
    before = f"""
model = small_model()
config = dict(
    train_micro_batch_size_per_gpu=2,
    optimizer=dict(type="Adam", params=dict(lr=0.1, eps=1.0, torch_adam=True)),
    zero_optimization=dict(
        stage={stage}, reduce_bucket_size=1000, allgather_bucket_size=1000,
        stage3_param_persistence_threshold=0,  # or so small a model would stay whole
    ),
)
first = weights(model)
"""
    after = """
for batch in rows[rank::2].split(2):
    engine.backward((engine(batch) - batch).square().mean())
    engine.step()
engine.save_checkpoint("out")
groups["data"] = engine.data_parallel_group
groups["sequence and data"] = engine.seq_data_parallel_group
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    last = weights(model)
"""
    check(tmp_path, "DeepSpeed", before, after)


@pytest.mark.parametrize("tensor_ranks", [2, 1], ids=["tensor-parallel", "data-parallel"])
def test_megatron(tmp_path, tensor_ranks):
    pytest.importorskip("megatron.core")
    before = f"sizes = dict(tensor_model_parallel_size={tensor_ranks})\n"
    after = """
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

torch.cuda.current_device = lambda: "cpu"  # where Megatron puts its buffers

config = TransformerConfig(
    num_layers=1, hidden_size=8, num_attention_heads=2, use_cpu_initialization=True, **sizes
)
common = dict(config=config, init_method=torch.nn.init.xavier_normal_, bias=True)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = ColumnParallelLinear(8, 16, **common)
        self.down = RowParallelLinear(16, 8, input_is_parallel=True, skip_bias_add=False, **common)

    def forward(self, x):
        return self.down(self.up(x)[0].tanh())[0]

model = DistributedDataParallel(config, DistributedDataParallelConfig(), Model())
first = weights(model)
share = rows.chunk(parallel_state.get_data_parallel_world_size())
for batch in share[parallel_state.get_data_parallel_rank()].unsqueeze(1).split(2):
    model.zero_grad_buffer()
    (model(batch) - batch).square().mean().backward()
    model.finish_grad_sync()
    for each in model.parameters():
        each.data -= 0.1 * each.main_grad
last = weights(model)

for name, group in vars(parallel_state).items():
    if isinstance(group, torch.distributed.ProcessGroup) and not name.endswith("_GLOO"):
        groups[name] = group
assert {"_TENSOR_MODEL_PARALLEL_GROUP", "_DATA_PARALLEL_GROUP"} < groups.keys()
"""
    check(tmp_path, "Megatron", before, after)
