"""The op database, and one call of an op with its comparison against the float64 reference."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cases.batch import TINY, Batch
from cases.tensors import (
    as_tuple,
    assert_accurate,
    assert_same_bits,
    get_storage_bytes,
    view_as_bits,
)
from dspark import planning_for
from dspark.kernels.runtime.target import TargetInfo
from dspark.ops import registry


class OpInfo(NamedTuple):
    """What the invariant tests need to know about an op, beyond its schema."""

    arguments: Callable  # builds all arguments from a `Batch`, in schema order
    kernels: Sequence[str]  # a pattern for the name of each launch, in order
    # The arguments with one entry per row. All but the first may have several.
    batched: Sequence[str]
    slots: str = ""  # the argument that holds each row's slot
    state: Sequence[str] = ()  # the arguments with one entry per slot
    scratch: bool = False  # a call may allocate its plan's scratch memory
    independent: bool = True  # a row's results do not depend on the other rows
    num_compared_results: int | None = None  # the number of results to compare, if not all
    tiled: bool = False  # also test the tile configuration of a target that has no Hopper kernel
    paged: bool = False  # takes page pools, whose layout is fixed, and a RoPE table of any layout
    compare: Callable | None = None  # takes the case, its results and the reference's
    compare_state: Callable | None = (
        None  # takes a mutated tensor, the reference's and the initial one
    )


OP_DB = {}


def register_op_info(name="", **fields):
    """Add the decorated argument builder to `OP_DB`, by default under its own name."""

    def decorate(arguments):
        OP_DB[name or arguments.__name__] = OpInfo(arguments, **fields)
        return arguments

    return decorate


@dataclasses.dataclass
class Case:
    """One call of an op. If `target` is set, the launches are planned for it.

    The items of a list are separate arguments, named like `kv[0]`.
    """

    op: str
    arguments: dict
    target: TargetInfo | None = None

    def __getitem__(self, name):
        return self.arguments[name]

    def __call__(self):
        with planning_for(self.target) if self.target else contextlib.nullcontext():
            return self.overload(**self.keywords)

    @property
    def keywords(self):
        """The arguments as the op takes them."""
        keywords = {}
        for name, value in self.arguments.items():
            base_name, bracket, _ = name.partition("[")
            keywords[base_name] = [*keywords.get(base_name, []), value] if bracket else value
        return keywords

    def expand_names(self, *base_names):
        """Return the argument names in `base_names`, with each list expanded to its items."""
        return [
            name
            for base_name in base_names
            for name in self.arguments
            if name.split("[")[0] == base_name
        ]

    @property
    def op_info(self):
        info = OP_DB[self.op]
        return info._replace(
            batched=self.expand_names(*info.batched), state=self.expand_names(*info.state)
        )

    @property
    def overload(self):
        name, _, overload = self.op.partition(".")
        return getattr(getattr(torch.ops.dspark, name), overload or "default")

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if torch.is_tensor(value)}

    @property
    def cos_sin_names(self):
        """The names of the RoPE tables whose last two dimensions must be contiguous."""
        return {name for name in self.tensors if name.endswith("freqs") and not self.op_info.paged}

    @property
    def page_pool_names(self):
        return set(self.expand_names("pages"))

    @property
    def index_names(self):
        """The names of the index tensors, on whose alignment no kernel is specialized."""
        return {name for name, x in self.tensors.items() if x.dtype in (torch.int32, torch.int64)}

    @property
    def mutated(self):
        written = (a.name for a in self.overload._schema.arguments if a.alias_info)
        return {name: self[name] for name in self.expand_names(*written) if name in self.tensors}

    def replace(self, **arguments):
        return dataclasses.replace(self, arguments=self.arguments | arguments)

    def map(self, transform, names=None):
        """Apply `transform` to the tensors in `names`, by default to all."""
        selected = (name for name in self.tensors if names is None or name in names)
        return self.replace(**{name: transform(self[name]) for name in selected})

    def take_rows(self, rows):
        """Return the same call on `rows` of the batch. It shares this case's slot state."""
        num_rows = len(self[self.op_info.batched[0]])

        def index_rows(tensor):
            if len(tensor) == num_rows:
                return tensor[rows]
            return tensor.unflatten(0, (num_rows, -1))[rows].flatten(0, 1)

        def index_offsets(offsets):
            return torch.cat([offsets[:1], offsets.diff()[rows]]).cumsum(0, dtype=offsets.dtype)

        batched = set(self.op_info.batched)
        return self.map(index_rows, batched - {"offsets"}).map(index_offsets, batched & {"offsets"})

    def plan(self, target):
        return registry.OPS[self.op].plan(target, *self.keywords.values())

    def clone(self):
        """Return a copy with the same strides and offsets."""
        return self.map(copy.deepcopy)

    def run_copy(self):
        """Run a copy, and return its results and its mutated tensors."""
        case = self.clone()
        return (*as_tuple(case()), *case.mutated.values())

    def run_reference(self):
        """Return the reference's results and mutated tensors, computed in float64."""
        case_fp64 = self.map(lambda t: t.double() if t.is_floating_point() else t.clone())
        results = registry.OPS[self.op].reference(*case_fp64.keywords.values())
        return as_tuple(results), case_fp64.mutated

    def check(self):
        """Run the op, compare its results and writes with the reference, and return the results."""
        before = self.clone()
        results = self()
        self.assert_matches_reference(before, results)
        return results

    def assert_matches_reference(self, before, results):
        """Check `results` and this case's tensors against the reference on `before`.

        `before` is a copy from before the call, and is overwritten.
        """
        expected_results, expected_state = before.run_reference()
        pairs = list(zip(as_tuple(results), expected_results, strict=True))
        if self.op_info.compare:
            self.op_info.compare(before, results, expected_results)
        else:
            for actual, expected in pairs[: self.op_info.num_compared_results]:
                assert_accurate(actual, expected)
        for name, expected in expected_state.items():
            (self.op_info.compare_state or _assert_written)(self[name], expected, before[name])
            before[name].copy_(self[name])
        for name, tensor in self.tensors.items():
            is_unchanged = torch.equal(get_storage_bytes(tensor), get_storage_bytes(before[name]))
            assert is_unchanged, f"{name}: unexpected write to its storage"


def _assert_written(state, expected, before):
    if not state.is_floating_point():
        return assert_same_bits(state, expected)
    written = (view_as_bits(expected) != view_as_bits(before.double())).any(-1)
    assert_accurate(state[written], expected[written])
    assert_same_bits(state[~written], before[~written])


def make_case(
    op,
    device,
    num_rows=3,
    geometry=TINY,
    dtype=torch.bfloat16,
    index=torch.int64,
    mixed=False,
    target=None,
    **options,
):
    """Return a call of `op` on active requests and, if `mixed`, padding and invalid rows."""
    batch = Batch(device, num_rows, geometry, dtype, index, mixed)
    arguments = {}
    for name, value in OP_DB[op].arguments(batch, **options).items():
        is_list = isinstance(value, list)
        arguments |= {f"{name}[{i}]": x for i, x in enumerate(value)} if is_list else {name: value}
    return Case(op, arguments, target)
