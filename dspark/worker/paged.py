"""Selection of the blocks of a paged sliding-window cache that a prefill worker transfers."""

from collections.abc import Iterable

from dspark.worker.host_values import to_host_int, to_host_list


def blocks_to_transfer(
    block_ids: Iterable[int],
    prompt_len: int,
    tokens_per_block: int,
    window_size: int,
    speculative_tokens: int = 0,
    beam_width: int = 1,
) -> list[int]:
    """Return the blocks that hold the prompt tokens inside the next token's window.

    `block_ids` is in token order and ends with the block of the last allocated token, which is
    `speculative_tokens` past the prompt. Leading blocks outside the window may already be evicted.
    """
    blocks = to_host_list("block_ids", block_ids)
    num_prompt_tokens = to_host_int("prompt_len", prompt_len)
    block_size = to_host_int("tokens_per_block", tokens_per_block, min_value=1)
    window = to_host_int("window_size", window_size, min_value=1)
    num_allocated = -(
        -(num_prompt_tokens + to_host_int("speculative_tokens", speculative_tokens)) // block_size
    )
    num_written = -(-num_prompt_tokens // block_size)
    num_stale = max(0, num_prompt_tokens + 1 - window) // block_size
    if to_host_int("beam_width", beam_width, min_value=1) > 1 and num_allocated > num_written:
        raise ValueError(
            f"beam_width: expected 1 when speculative tokens add a block, got {beam_width}"
        )
    if not num_allocated - num_stale <= len(blocks) <= num_allocated:
        raise ValueError(
            f"block_ids: expected {num_allocated - num_stale} to {num_allocated} blocks for "
            f"{num_prompt_tokens} prompt and {speculative_tokens} speculative tokens, "
            f"got {len(blocks)}"
        )
    # Drop the speculative blocks first: a window counted back from them would keep an unwritten
    # block.
    blocks = blocks[: len(blocks) - (num_allocated - num_written)]
    return blocks[len(blocks) - (num_written - num_stale) :]
