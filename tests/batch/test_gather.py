import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfmt.batch import gather as module
from shardfmt.batch import kernel
from shardfmt.batch.gather import gather
from shardfmt.batch.take import take


@given(
    st.sampled_from(["uint8", "uint16", "int32", "float64", "bool"]),
    st.integers(0, 60),
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), max_size=12),
    st.sampled_from([4, 30]),
)
def test_gathering_equals_joining_slices(dtype, size, shares, buffer_bits):
    values = np.random.default_rng(size).integers(0, 200, size).astype(dtype)
    starts, stops = np.sort(np.array(shares).reshape(-1, 2) * size).astype(np.int64).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BUFFER_BITS", buffer_bits)
        found = gather([values, values.copy()], starts % 2, starts, stops - starts)
        if size:
            module._views([values, values.copy()], starts % 2, starts, stops - starts).validate(
                full=True
            )
    assert found.dtype == dtype
    assert found.tobytes() == kernel.joined(values, starts, stops - starts).tobytes()
    assert found.tolist() == [v for a, b in zip(starts, stops, strict=True) for v in values[a:b]]


@pytest.mark.parametrize(("start", "length"), [(-1, 20), (90, 20), (5, -1)])
def test_a_stretch_outside_the_array_is_refused(start, length):
    with pytest.raises(IndexError):
        gather([np.arange(100)], np.array([0]), np.array([start]), np.array([length]))


@given(st.lists(st.none() | st.lists(st.none() | st.integers(0, 9)), min_size=2), st.randoms())
def test_taking_equals_arrows_own(lists, random):
    texts = [None if each is None else "é" * len(each) for each in lists]
    columns = [pa.array(lists, pa.large_list(pa.int16())), pa.array(texts, pa.large_string())]
    array = pa.StructArray.from_arrays(columns, ["a", "b"])[1:]
    rows = np.array(random.choices(range(len(array)), k=5))
    assert take(array, rows) == array.take(rows)
