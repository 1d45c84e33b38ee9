"""Faults that are put in on purpose must be caught, or the other tests here would prove nothing."""

import pytest

from cardless.sanitized.launches import ADAMW, steps_on_two_streams
from generated_runs import GENERATED, train
from stepforge.engine.backends.generated import cuda
from stepforge.engine.backends.generated.frame import Frame


def train_misaligned():
    train(ADAMW, misaligned=True, **GENERATED)


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("i + LANES <= stop", "i < stop", "heap-buffer-overflow"),
        ("(addresses) & 15", "(addresses) & 1", "misaligned address"),
        ("__shfl_down_sync(0x", "threadIdx.x == 3 ? 0 : __shfl_down_sync(0x", "diverges at a shuffle"),
    ],
    ids=["a vector passes the end", "alignment is not checked", "a thread misses the shuffles"],
)
def test_a_broken_source(right, wrong, told, report_of, monkeypatch):
    source = cuda.source
    monkeypatch.setattr(cuda, "source", lambda frame: source(frame).replace(right, wrong))
    assert told in report_of(train_misaligned)


def test_a_table_that_overstates_a_tensor_by_one_element(report_of, monkeypatch):
    geometry = Frame.geometry
    monkeypatch.setattr(
        Frame, "geometry", lambda frame, sizes: geometry(frame, sizes._replace(matrix=(1, sizes.matrix[1] + 1)))
    )
    assert "heap-buffer-overflow" in report_of(train_misaligned)


def test_scratch_that_is_dropped_before_the_launch(report_of, monkeypatch):
    allocate = cuda.CudaTarget._allocate

    class Dangling:
        def __init__(self, target, size):
            address = allocate(target, size).data_ptr()
            self.data_ptr = lambda: address

    monkeypatch.setattr(cuda.CudaTarget, "_allocate", lambda target, size: Dangling(target, size))
    assert "heap-use-after-free" in report_of(train_misaligned)


def test_an_upload_that_streams_share(report_of, monkeypatch, card):
    uploaded = cuda.CudaTarget._uploaded
    monkeypatch.setattr(cuda.CudaTarget, "_uploaded", lambda target, table, stream: uploaded(target, table, 0))
    assert "heap-use-after-free" in report_of(lambda: steps_on_two_streams(card))
