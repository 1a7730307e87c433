"""The life of the row cache."""

import collections
import copy

import pytest
import torch
from eager_training import assert_close, assert_same
from plain_tensor_train import full_tables

from pullback.nn import OptimType, TTEmbeddingBag

LR, EPS = 0.1, 1e-3


def bag_of(**options):
    torch.manual_seed(0)
    settings = {"cache_size": 3, "learning_rate": LR, "eps": EPS} | options
    return TTEmbeddingBag(1000, 6, [3], [30, 34], [2, 3], **settings).double()


def rows_of(bag, rows):
    """One bag for each look-up."""
    return bag(torch.tensor(rows), torch.arange(len(rows) + 1))


def cached(bag):
    entries = zip(bag.hashtbl.tolist(), bag.cache_state.tolist(), strict=True)
    return {row: bag.cache_weight[slot].detach().clone() for row, slot in entries if slot >= 0}


def counts(bag):
    return {r: n for r, n in zip(bag.hashtbl.tolist(), bag.cache_freq.tolist(), strict=True) if n}


def from_cores(bag, rows):
    return full_tables(list(bag.tt_cores), bag)[0, rows].detach()


@pytest.mark.parametrize("hashtbl_size", [0, 64])
@pytest.mark.parametrize("optimizer", [OptimType.SGD, OptimType.EXACT_ADAGRAD])
def test_the_whole_life(optimizer, hashtbl_size):
    bag = bag_of(optimizer=optimizer, hashtbl_size=hashtbl_size)
    seen = [7] * 5 + [500] * 4 + [999] * 3 + [1, 2, 2]
    assert_close(rows_of(bag, seen).detach(), from_cores(bag, seen))
    assert counts(bag) == collections.Counter(seen) and bag.warmup

    bag.cache_populate()
    assert_close(cached(bag), dict(zip([7, 500, 999], from_cores(bag, [7, 500, 999]), strict=True)))

    # Hits train their rows alone, one after the other.
    cores, expected, squares = copy.deepcopy(bag.tt_cores), cached(bag), collections.Counter()
    hits, grads = [7, 999, 7, 7], torch.randn(4, 6, dtype=torch.float64)
    rows_of(bag, hits).backward(grads)
    for row, u in zip(hits, grads, strict=True):
        squares[row] += u.square().mean().item()
        expected[row] -= LR * u / (1 if optimizer is OptimType.SGD else squares[row] ** 0.5 + EPS)
    assert_close(cached(bag), expected)
    assert_same(bag.tt_cores.state_dict(), cores.state_dict())
    assert_close(rows_of(bag, [3, 7]).detach(), torch.stack([from_cores(bag, 3), expected[7]]))

    loaded = bag_of(optimizer=optimizer, hashtbl_size=hashtbl_size, weight_dist="normal")
    loaded.load_state_dict(bag.state_dict())
    for module in (bag, loaded):
        rows_of(module, [7, 3, 500]).square().sum().backward()
    assert_same(loaded.state_dict(), bag.state_dict())
    assert not torch.equal(bag.tt_cores[0], cores[0])

    trained = cached(bag)
    bag.update_cache(torch.tensor([40] * 50 + [41] * 50))
    table = rows_of(copy.deepcopy(bag), list(range(1000))).detach()
    bag.cache_populate()
    assert_same(cached(bag), trained)
    assert_close(bag.full_weight()[:1000].detach(), table)

    bag.update_cache(torch.tensor([40] * 50 + [41] * 50))
    bag.cache_populate(evict=True)
    assert_close(cached(bag), {7: trained[7], 40: from_cores(bag, 40), 41: from_cores(bag, 41)})
    if bag.cache_optimizer_state is not None:
        assert bag.cache_optimizer_state.count_nonzero() == 1

    bag.reset_cache()
    assert not cached(bag) and not counts(bag)
    assert_close(rows_of(bag, [7]).detach(), from_cores(bag, [7]))


def test_later_rows_get_only_the_free_slots():
    bag = bag_of()
    for rows in [5], [6, 6, 7, 7, 7, 8, 8, 8]:
        rows_of(bag, rows).sum().backward()
        bag.cache_populate()
    assert cached(bag).keys() == {5, 7, 8}


def test_a_dense_gradient_for_the_cache():
    bag = bag_of(sparse=False)
    rows_of(bag, [5]).sum().backward()
    assert bag.cache_weight.grad is None
    bag.cache_populate()
    bag.zero_grad()
    rows_of(bag, [5, 5]).sum().backward()
    assert bag.cache_weight.grad.sum(1).tolist() == [12, 0, 0] and not bag.tt_cores[0].grad.any()


def test_a_large_cache_is_updated_by_rows():
    bag = TTEmbeddingBag(100_000, 4, [2], cache_size=20_000, optimizer=OptimType.EXACT_ADAGRAD)
    bag.update_cache(torch.arange(0, 100_000, 5))
    bag.cache_populate()
    before = bag.cache_weight.detach().clone()
    rows_of(bag, [10, 11, 10, 99_995]).sum().backward()
    moved = (before - bag.cache_weight)[bag.cache_state[[10, 99_995]]]
    torch.testing.assert_close(moved[:, 0], torch.tensor([0.1 + 0.1 / 2**0.5, 0.1]))
    assert (before != bag.cache_weight).any(1).sum() == 2 and bag.cache_optimizer_state.sum() == 3


def test_a_full_table_leaves_rows_uncounted_and_results_right():
    bag, rows = bag_of(hashtbl_size=20), list(range(0, 1000, 7))
    for _ in range(20):
        assert_close(rows_of(bag, rows).detach(), from_cores(bag, rows))
    assert len(counts(bag)) == 20 and max(counts(bag).values()) == 20
    assert set(counts(bag)) <= set(rows)


@pytest.mark.parametrize("entries", [1000, 40])
def test_a_checkpoint_of_fbtt_embedding(entries):
    """Its shapes are not those that we would choose, and its entries stand anywhere."""
    rows, places = torch.randperm(1000)[:40], torch.randperm(entries)[:40]
    cores = [torch.randn(1, 25, 3 * 4), torch.randn(1, 40, 4 * 2)]
    state = {
        "L": torch.tensor([40, 1]),
        "hashtbl": torch.full((entries,), -1).index_put((places,), rows),
        "cache_freq": torch.zeros(entries).long().index_put((places,), torch.arange(40, 0, -1)),
        "cache_state": torch.full((entries,), -1).index_put((places[:5],), torch.arange(5)).int(),
        "cache_weight": torch.randn(5, 6),
        "cache_optimizer_state": torch.arange(30.0).view(5, 6),
    }
    for k, core in enumerate(cores):
        state |= {f"tt_cores.{k}": core, f"optimizer_state.optimizer_state{k}": core**2}
    bag = TTEmbeddingBag(
        1000, 6, [4], optimizer=OptimType.EXACT_ADAGRAD, cache_size=5, hashtbl_size=entries
    )
    bag.load_state_dict(state)
    assert (bag.tt_p_shapes, bag.tt_q_shapes) == ([25, 40], [3, 2])
    assert counts(bag) == dict(zip(rows.tolist(), range(40, 0, -1), strict=True))
    assert bag.cache_optimizer_state.tolist() == [0, 1, 2, 3, 4]
    expected = torch.cat([state["cache_weight"], full_tables(cores, bag)[0, rows[5:]]])
    torch.testing.assert_close(rows_of(bag, rows.tolist()), expected)
    assert counts(bag)[rows[0].item()] == 41
