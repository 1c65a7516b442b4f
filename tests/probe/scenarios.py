"""Small trainings that run the same on one process and on two ranks. As a program, it is one of the ranks."""

import contextlib
import datetime
import hashlib
import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import trl
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from rl4llm.probe import Probe, ProbeCallback, ranks
from tests.probe.tiny import VOCAB, tiny_trainer

TRAINERS = {
    "dapo": {},
    "grpo, lora, kl": {"loss_type": "grpo", "lora": True, "beta": 0.1},
    "rloo": {"kind": "RLOO"},
}
LOOPS = ("before", "between", "after", "live graph", "spanning")
FAULTS = ("forward", "backward", "loss", "keeping")


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def digest(model):
    parts = (p.to_local() if hasattr(p, "to_local") else p for p in model.state_dict().values())
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()


def scripted(base):
    """Its responses depend on the step and on their place in the whole batch, and not on the rank."""

    class Scripted(base):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            # Real generation leaves FSDP2 in another state, so it runs too.
            real = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            dice = torch.Generator().manual_seed(self.state.global_step)
            rows = torch.randint(VOCAB, (24, 6), generator=dice).tolist()
            rows = [row[: row.index(VOCAB - 1) + 1] if VOCAB - 1 in row else row for row in rows]
            own = rows[place()[0] * len(prompt_ids) :][: len(prompt_ids)]
            return (own, *real[1:]) if isinstance(real, tuple) else own

    return Scripted


@contextlib.contextmanager
def accelerate_with(layout):
    """Asked for FSDP2 on a CPU, accelerate runs DDP unless its state is told otherwise."""
    build = accelerate.state.AcceleratorState.__init__
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )

    def sharded(state, *args, **kwargs):
        build(state, *args, **kwargs)
        state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin

    accelerate.state.AcceleratorState._reset_state()
    with mock.patch.object(
        accelerate.state.AcceleratorState, "__init__", sharded if layout == "fsdp2" else build
    ):
        yield


def plant(fault, trainer, probe):
    """Rank 1 fails in the second measurement: in a forward or a backward pass, or in the trainer's loss."""

    def fail(*_):
        if probe.measurements and inside_the_probe():
            raise torch.OutOfMemoryError("planted")

    def fail_in_backward(module, inputs, output):
        if output.requires_grad and inside_the_probe() and probe.measurements:
            output.register_hook(lambda _: (_ for _ in ()).throw(torch.OutOfMemoryError("planted")))

    layer = trainer.model.model.layers[0]
    if fault == "forward":
        layer.mlp.register_forward_hook(lambda *_: fail() if torch.is_grad_enabled() else None)
    elif fault == "backward":
        layer.self_attn.o_proj.register_forward_hook(fail_in_backward)
    elif fault == "loss":
        reduce = trainer.accelerator.reduce
        trainer.accelerator.reduce = lambda *args, **kwargs: fail() or reduce(*args, **kwargs)
    else:
        record = probe._recorder.record_progress
        probe._recorder.record_progress = lambda *args: record(*args) or 1 / 0


def inside_the_probe():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_measure":
        frame = frame.f_back
    return frame is not None


def train(folder, layout="one", probed=True, fault=None, kind="GRPO", **settings):
    """Three groups of eight a step, so that the second spans the ranks."""
    with accelerate_with(layout):
        trainer = tiny_trainer(
            folder,
            kind,
            subclass=scripted(getattr(trl, f"{kind}Trainer")),
            num_generations=8,
            per_device_train_batch_size=12 // place()[1],
            gradient_accumulation_steps=2,
            max_completion_length=1,
            optim="sgd",
            **{"max_steps": 2} | settings,
        )
        probe = ProbeCallback(trainer, every=1)
        if probed:
            trainer.add_callback(probe)
        if fault and place()[0] == 1:
            plant(fault, trainer, probe)
        trainer.train()
    return {
        "measurements": list(map(asdict, probe.measurements)),
        "norms": [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row],
        "weights": digest(trainer.model),
        "wrapper": type(trainer.model_wrapped).__name__,
    }


def loop(folder, layout="one", when="before", fault=None):
    """Four groups of four. Ranks take alternate groups or, if "spanning", half of each."""
    rank, size = place()
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    if layout in ("fsdp2", "hybrid"):
        shape = {"fsdp2": (2,), "hybrid": (2, 1)}[layout]
        mesh = dist.device_mesh.init_device_mesh(
            "cpu", shape, mesh_dim_names=("copy", "shard")[-len(shape) :]
        )
        for module in (policy[0], policy[2], policy):
            fully_shard(module, mesh=mesh)
    static = when != "live graph" or fault == "static"
    model = nn.parallel.DistributedDataParallel(policy, static_graph=static) if layout == "ddp" else policy
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if fault == "weights" and rank:
        policy[0].weight.data += 1
    if fault == "dtensor":
        sharded = DTensor.from_local(
            torch.ones(2), dist.device_mesh.init_device_mesh("cpu", (2,)), [Shard(0)]
        )
    probe = Probe(model, folder, every=1)
    for step in range(3):
        inputs, rewards = torch.randn(4, 4, 3), torch.randn(4, 4)
        advantages = rewards - rewards.mean(1, keepdim=True)
        own = (slice(None), slice(rank, None, size)) if when == "spanning" else slice(rank, None, size)
        inputs, rewards, advantages = inputs[own], rewards[own], advantages[own]

        def group_loss(
            i, advantages=advantages, inputs=inputs, planted=fault == "loss" and (rank, step) == (1, 1)
        ):
            if planted and i == 1:
                raise ValueError("planted")
            if fault == "dtensor":
                # A loss that reads a sharded parameter whole, after the place at which one rank fails.
                if (rank, len(probe.measurements)) == (1, 1):
                    raise ValueError("planted")
                assert sharded.full_tensor().shape == (4,)
            if fault == "parts" and rank:
                return [(model(inputs[i])[:, 0] * advantages).sum() / 8 for _ in range(2)]
            return (
                model(inputs[i])[:, 0] * (advantages if advantages.ndim == 1 else advantages[i])
            ).sum() / 4

        if when == "before" and (fault != "alone" or rank == 0):
            probe.step(group_loss, rewards, advantages=advantages, entropy=1.0)
        if when == "spanning":
            probe.step(group_loss, rewards, group_ids=range(4))
        losses = (model(inputs)[..., 0] * advantages).sum(1) / 4
        if when in ("between", "live graph"):
            probe.step(group_loss if when == "between" else losses.__getitem__, rewards)
        (losses.mean() * (size if when == "spanning" else 1)).backward()
        if when == "after":
            probe.step(group_loss, rewards)
        optimizer.step()
        optimizer.zero_grad()
    return {"measurements": list(map(asdict, probe.measurements)), "weights": digest(policy)}


def scenarios(tier):
    """The quick tier has every loop and one trainer. The slow one has the other trainers."""
    for layout in ("ddp", "fsdp2", "hybrid") if tier == "quick" else ():
        for when in (*LOOPS, "never"):
            yield f"loop {layout} {when}", loop, {"layout": layout, "when": when}
        for fault in ("loss", "dtensor", "alone", "parts", "weights"):
            if fault != "weights" or layout == "ddp":
                yield f"loop {layout} fault {fault}", loop, {"layout": layout, "fault": fault}
    if tier == "quick":
        yield "loop ddp fault static", loop, {"layout": "ddp", "when": "live graph", "fault": "static"}
    for layout in ("ddp", "fsdp2"):
        for name, settings in TRAINERS.items():
            if (name == "dapo") == (tier == "quick"):
                yield f"{layout} {name}", train, {"layout": layout, **settings}
        if tier == "quick":
            continue
        # The quantile is a collective in the loss. It depends on the micro-batches, and so on the ranks.
        noisy = {"layout": layout, "dropout": 0.2, "top_entropy_quantile": 0.5, "max_steps": 3}
        yield f"{layout} without", train, {"probed": False, **noisy}
        yield f"{layout} with", train, noisy
        for fault in FAULTS:
            yield f"{layout} fault {fault}", train, {"fault": fault, **noisy}


def main(folder, tier):
    rank, timeout = int(os.environ["RANK"]), datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    notices = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("rl4llm.probe").addHandler(handler)
    results = {}
    for number, (name, run, options) in enumerate(scenarios(tier)):
        print(name, flush=True)
        dist.barrier()
        waiting = 0.2 if options.get("fault") == "alone" else 240
        with mock.patch.multiple(ranks, ROLL_CALL_SECONDS=waiting, _roll_calls=iter([number])):
            results[name] = run(folder / name, **options) | {"notices": notices.copy()}
        notices.clear()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
