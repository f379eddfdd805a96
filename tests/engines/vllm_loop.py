"""`vllm_loop.py DIRECTORY OPTIONS` runs `LLM.generate` on `qwen3.save_checkpoints`' models.

It prints a line of JSON after the start and after each batch. `OPTIONS` are JSON for `vllm.LLM`.
"""

import json
import os
import sys
from unittest import mock

import torch

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the drafts can be recorded

from vllm import LLM, SamplingParams

from dspark import ops

PROMPTS = [dict(prompt_token_ids=list(range(n, 8 * n))) for n in (1, 2, 5, 11, 30)]
stats = dict(drafts=[], eager_heads=0, captured_heads=0)


def print_result(**fields):
    print("RESULT", json.dumps(stats | fields), flush=True)
    stats.update(drafts=[], eager_heads=0, captured_heads=0)


def markov_draft(*arguments, original=ops.markov_draft):
    is_capturing = arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()
    stats["captured_heads" if is_capturing else "eager_heads"] += 1
    return original(*arguments)


def record_drafts(speculator):
    def propose(*arguments, original=speculator.propose, **options):
        drafts = original(*arguments, **options)
        stats["drafts"].append(drafts.tolist())
        return drafts

    speculator.propose = propose


def generate(llm, temperature):
    settings = SamplingParams(temperature=temperature, seed=3, max_tokens=64, ignore_eos=True)
    outputs = llm.generate(PROMPTS, settings, use_tqdm=False)
    print_result(texts=[list(output.outputs[0].token_ids) for output in outputs])


def sleep_and_reload(llm, drafter):
    """vLLM discards all weights. The drafter wakes up with another Markov head."""
    saved = {name: weight.cpu() for name, weight in drafter.named_parameters()}
    saved["model.markov_head.markov_w2.weight"][::8] *= -1
    # vLLM asserts that the GPU's free memory has not shrunk, which other processes can violate.
    with mock.patch.object(torch.accelerator, "get_memory_info", return_value=(0, 0)):
        llm.sleep(level=2)
    llm.wake_up()
    for name, weight in drafter.named_parameters():
        weight.data.copy_(saved[name])
    llm.collective_rpc("reload_weights")


def main(directory, options):
    speculative = dict(
        method="dspark", model=f"{directory}/drafter", attention_backend="TRITON_ATTN"
    )
    defaults = dict(
        skip_tokenizer_init=True, max_model_len=512, max_num_seqs=8, enable_prefix_caching=False,
        attention_backend="TRITON_ATTN", kv_cache_memory_bytes=2**31, gpu_memory_utilization=0.03,
        max_num_batched_tokens=512, kernel_config=dict(enable_jit_warmup=False),
        speculative_config=speculative | options.pop("speculative_config", {}),
        compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
    )  # fmt: skip
    llm = LLM(f"{directory}/target", **defaults | options)
    print_result()
    (speculator,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    record_drafts(speculator)
    generate(llm, 0.0)
    generate(llm, 1.0)
    if options.get("enable_sleep_mode"):
        sleep_and_reload(llm, speculator.model)
        generate(llm, 0.0)


if __name__ == "__main__":
    with mock.patch.object(ops, "markov_draft", markov_draft):
        main(sys.argv[1], json.loads(sys.argv[2]))
