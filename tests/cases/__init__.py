"""`OP_DB`, which has test inputs for every registered op, and its helpers.

To add an op, write a builder of its arguments under `@register_op_info` in its family's module,
which `suite` imports. The invariant, code generation and launcher tests then include it.
"""

from cases.batch import FLASH, NUM_POSITIONS, NUM_ROW_KINDS, ODD, PRO, TINY, Geometry
from cases.suite import (
    H100,
    HOPPER_KERNELS,
    PORTABLE_KERNELS,
    ROOT,
    SMALL_TARGET,
    SPLIT_KERNELS,
    UncachedTarget,
    all_kernels,
    all_ops,
    both_kernels,
    get_compile_key,
    get_compile_keys,
    kernel_and_reference,
    list_compiled_launches,
    parametrize_kernels,
    parametrize_ops,
    record_kernel_names,
    run_python,
    select_by_device,
    select_ops,
)
from cases.table import OP_DB, Case, make_case
from cases.tensors import (
    TOLERANCE,
    as_tuple,
    assert_accurate,
    assert_same_bits,
    get_storage_bytes,
    make_fused_slice,
    make_misaligned,
    make_poisoned_tensor,
    make_rope_table,
    make_strided,
    make_transposed,
    randomize_tensor,
    view_as_bits,
)
