import pytest

from distamp import DistampError
from distamp.step.precision import settle


@pytest.mark.parametrize(
    ("scale", "ranks", "wire"),
    [(128, 8, "fp16"), (128, 64, "fp32"), (None, 9, "fp32"), (1024, 64, "fp16"), ("auto", 1024, "fp16")],
)
def test_a_small_fixed_scale_takes_the_fp32_wire_on_many_ranks(scale, ranks, wire):
    assert settle("auto", scale, computes_in_fp16=True, ranks=ranks)[0] == wire


def test_asking_for_the_fp16_wire_with_it_is_refused():
    with pytest.raises(DistampError, match="at least 1024"):
        settle("fp16", 128, computes_in_fp16=True, ranks=64)
