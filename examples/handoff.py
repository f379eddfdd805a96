"""Disaggregated serving: rank 0 prefills two requests and sends them, rank 1 drafts for them.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/handoff.py

It runs on the CPU over gloo. With NCCL, send `geometry`, which stays on the CPU, by a gloo group.
"""

import torch
import torch.distributed as dist

import dspark

CONFIG = dspark.Config(n_heads=4, head_dim=64, rope_head_dim=16, window_size=16, max_position=4096)
REQUEST_IDS, PROMPT_LENGTHS = ["short", "long"], [5, 40]
S, B, H, D = CONFIG.n_stages, CONFIG.block_size, CONFIG.n_heads, CONFIG.head_dim


def make_activations(*shape: int) -> torch.Tensor:
    """Return random values in place of the model's activations, identical on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def make_worker() -> dspark.Worker:
    return dspark.Worker(CONFIG, make_activations(S, D), make_activations(S, H), max_requests=4)


def make_prefilled_worker() -> dspark.Worker:
    worker = make_worker()
    worker.prefill(REQUEST_IDS, [0, 0], PROMPT_LENGTHS, make_activations(sum(PROMPT_LENGTHS), S, D))
    return worker


def run_first_step(worker: dspark.Worker) -> torch.Tensor:
    worker.prepare(REQUEST_IDS)
    worker.commit(make_activations(2, 1, S, D), torch.tensor([1, 1]), torch.tensor(PROMPT_LENGTHS))
    return worker.attend(0, make_activations(2, B, H, D), make_activations(2, B, D))


def run_prefill_rank() -> None:
    worker = make_prefilled_worker()
    for tensor in worker.export(REQUEST_IDS):
        dist.send(tensor, dst=1)
    worker.release(REQUEST_IDS)


def run_decode_rank() -> None:
    worker = make_worker()
    handoff = worker.empty_handoff(len(REQUEST_IDS))
    for tensor in handoff:
        dist.recv(tensor, src=0)
    worker.load(REQUEST_IDS, handoff)
    if not torch.equal(run_first_step(worker), run_first_step(make_prefilled_worker())):
        raise SystemExit("The first draft differs from a single worker's.")
    print("The first draft equals a single worker's, bit for bit.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        run_prefill_rank()
    else:
        run_decode_rank()
    dist.barrier()
    dist.destroy_process_group()
