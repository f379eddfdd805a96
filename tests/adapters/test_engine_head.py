"""`EngineHead` and its hooks, on a module with Markov weights."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import dspark
from dspark import head as head_module
from dspark import patching
from dspark.patching import heads

pytestmark = pytest.mark.host_logic


class Drafter(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.w1, self.w2 = (
            torch.nn.Parameter(torch.randint(-3, 4, (rows, 16), device=device).float(), False)
            for rows in (160, 144)
        )
        self.offsets = torch.randint(16, (144,), device=device)
        self.logits = torch.randn(2, 3, 144, device=device)
        self.anchors = torch.tensor([3, 150], device=device)

    def load(self, weight, values):
        weight.data.copy_(values)

    def run_step(self):
        pass

    def get_head(self):
        return heads.get_or_create_head(self, lambda owner: [owner.w1, owner.w2, owner.offsets])

    def draft(self):
        return self.get_head().draft(self.logits, self.anchors)

    def compute_expected(self):
        ids = torch.arange(len(self.w2), device=self.w2.device) + self.offsets
        arguments = self.logits, self.anchors, self.w1, self.w2, None, None, ids
        return dspark.reference.markov_draft(*arguments)[0]


@pytest.fixture(autouse=True)
def _patch_hooks():
    gc.collect()  # the heads of other tests would follow these hooks too
    targets = [heads.make_reload_hook(Drafter, "load"), heads.make_step_hook(Drafter, "run_step")]
    patching.apply_patches("Toy", __name__, dict(head=lambda: targets), strict=True)
    yield
    patching.restore_originals("Toy")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["w1", "w2", "offsets"])
def test_reload_hook_rebuilds_the_table_in_place(device, mode, name):
    with mode():
        drafter = Drafter(device)
        head, weight = drafter.get_head(), getattr(drafter, name)
        address = head.top_biases.data_ptr()
        drafter.load(weight, weight.flip(0))
    assert torch.equal(drafter.draft(), drafter.compute_expected())
    assert drafter.get_head() is head and head.top_biases.data_ptr() == address


def test_reload_hook_skips_the_rebuild_for_equal_weights(device):
    """vLLM 15254."""
    drafter = Drafter(device)
    drafter.get_head()
    with mock.patch.object(dspark.ops, "markov_scores", side_effect=AssertionError("rebuilt")):
        drafter.load(drafter.w2, drafter.w2.clone())
        with pytest.raises(AssertionError, match="rebuilt"):
            drafter.load(drafter.w2, -drafter.w2)


def test_step_hook_rebuilds_the_table_after_an_untracked_write(device):
    drafter = Drafter(device)
    head = drafter.get_head()
    drafter.w2.data.neg_()
    for _ in range(2 * head_module.CHECK_INTERVAL):
        drafter.run_step()
    assert torch.equal(head.top_biases, (drafter.w1 @ drafter.w2.T).topk(128).values)


def test_draft_follows_written_and_moved_weights(device):
    drafter = Drafter(device)
    drafter.draft()
    drafter.w2.neg_()
    assert torch.equal(drafter.draft(), drafter.compute_expected())
    drafter.w2 = torch.nn.Parameter(drafter.w2.flip(0), False)
    assert torch.equal(drafter.draft(), drafter.compute_expected())


def test_weights_of_another_dtype_are_unsupported_and_pass_the_hooks(device):
    drafter = Drafter(device)
    drafter.draft()
    drafter.w2.data = drafter.w2.half()
    drafter.run_step()
    with pytest.raises(heads.UnsupportedError, match=r"Markov weights: expected .*float16"):
        drafter.draft()


def test_head_that_scatters_keeps_last_distinct_ids(device):
    """With a repeated id, a captured draft would hide one token's score from the verifier."""
    drafter = Drafter(device)
    drafter.offsets.fill_(3)
    head = heads.EngineHead(drafter, lambda d: [d.w1, d.w2, d.offsets], scatter_scores=True)
    drafter.offsets[0] = 4
    drafter.run_step()
    assert head.draft_to_target.tolist() == list(range(3, 147))
    with pytest.raises(heads.UnsupportedError, match="draft_to_target: expected"):
        head.draft(drafter.logits, drafter.anchors)


def test_head_is_freed_with_its_owner(device):
    drafter = Drafter(device)
    table = weakref.ref(drafter.get_head().top_biases)
    del drafter
    gc.collect()
    assert table() is None


def test_get_heads_omits_head_whose_owner_was_freed(device):
    drafter = Drafter(device)
    head = drafter.get_head()
    assert head in heads.get_heads()
    del drafter
    gc.collect()
    assert head not in heads.get_heads()


def test_reload_hook_keeps_an_unreachable_owner_alive_during_its_refresh(device):
    """The garbage collector can free the drafter of an earlier load at any allocation."""
    drafters = [Drafter(device)]
    head, owner = drafters[0].get_head(), weakref.ref(drafters[0])

    def release_and_update(update_weights=head._update_weights):
        drafters.clear()
        update_weights()

    head._update_weights = release_and_update
    heads.refresh()
    assert owner() is None


@pytest.mark.gpu
def test_graph_follows_a_reload_but_cannot_build_the_table(device):
    drafter, other, graph = Drafter(device), Drafter(device), torch.cuda.CUDAGraph()
    drafter.draft()
    with torch.cuda.graph(graph):
        tokens = drafter.draft()
        with pytest.raises(heads.UnsupportedError, match="one eager step first"):
            other.get_head()
    drafter.load(drafter.w2, -drafter.w2)
    graph.replay()
    assert torch.equal(tokens, drafter.compute_expected())
