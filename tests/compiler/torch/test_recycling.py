import numpy as np

from pullback.torch.recycling import recycled


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    view = (300, 4), (4, 1), np.dtype("float32")
    first = recycled(view)
    address, row = first.data_ptr(), first.detach()[1].fill_(1)
    del first
    second = recycled(view).fill_(2)
    assert second.data_ptr() != address and row.tolist() == [1] * 4
    del row
    assert recycled(view).data_ptr() == address
