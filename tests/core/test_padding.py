"""The few sizes to which batches are padded."""

import torch

from cbm_core.padding import pad_on_gpu, pad_rows, padded_size


def test_batches_of_up_to_256_have_ten_sizes():
    sizes = [padded_size(count) for count in range(1, 257)]
    assert sorted(set(sizes)) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256]
    assert all(count <= size < 2 * count for count, size in enumerate(sizes, 1))
    assert padded_size(0) == 0


def test_no_batch_is_padded_beyond_a_full_one():
    assert [padded_size(count, most=48) for count in (3, 33, 48, 50)] == [4, 48, 48, 50]


def test_padding_repeats_the_last_row_and_keeps_the_memory_format():
    batch = torch.rand(3, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    padded = pad_rows(batch, 5)
    assert torch.equal(padded, batch[[0, 1, 2, 2, 2]])
    assert padded.is_contiguous(memory_format=torch.channels_last)
    assert pad_on_gpu(batch) is batch
