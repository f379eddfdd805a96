"""Constants that the kernels, the ops and the references share. Imports nothing from dspark."""

import enum

# A slot handle is `slot + generation * GENERATION_STRIDE`; see `dspark.kernels.common.slot_state`.
GENERATION_STRIDE = 2**16

DRAFT_BLOCK_ALIGNMENT = 8  # TensorRT-LLM pads a draft block to a multiple of this many rows


class Fault(enum.IntEnum):
    """The reason why a batch row's attention output is NaN."""

    NONE = 0
    POSITION = 1  # the input position is negative or greater than `max_position`
    NUM_ACCEPTED = 2  # negative or greater than the row's token count, or `offsets` is invalid
