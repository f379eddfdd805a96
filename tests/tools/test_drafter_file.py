"""The padding of a drafter's vocabulary, and the block sizes at which its file is timed."""

import pytest
import torch

from bench.models.drafter_file import DrafterFile, get_source_tokens
from bench.suites import head
from dspark.kernels.markov import bucket_topk


@pytest.mark.parametrize("sizes", [(49152, 129280), (129280, 151936), (129280, 262272)])
def test_get_source_tokens_separates_copies_into_buckets(sizes):
    (vocab_size, padded_size), sources = sizes, get_source_tokens(*sizes)
    assert torch.equal(sources[:vocab_size], torch.arange(vocab_size))
    assert 0.49 * vocab_size < sources[vocab_size:].min() < sources.max() < vocab_size
    num_buckets = bucket_topk.allocate_bucket_topk(torch.empty(1, 1, padded_size)).NUM_BUCKETS
    buckets = torch.arange(padded_size) // bucket_topk.SEGMENT_SIZE.value % num_buckets
    assert len((sources * num_buckets + buckets).unique()) == padded_size


def test_generate_jobs_adds_block_5_for_file_of_block_7(tmp_path):
    keys_5, keys_7 = (
        [job.key for job in head.generate_jobs(DrafterFile(tmp_path, 129280, 256, block, 1024))]
        for block in (5, 7)
    )
    assert set(keys_5) < set(keys_7) and len(set(keys_7)) == len(keys_7)
    assert {key.problem.block for key in set(keys_7) - set(keys_5)} == {7}
