"""A window's rows, worked out without holding its samples."""

import numpy as np

from shardfmt.batch.measure import Measure
from shardfmt.format.arrays import Ints, split_list
from shardfmt.plan.passes import Slot
from shardfmt.read.reader import Reader

# A window is drawn from all over its dataset, and so needs every file of lengths.
_MOST_INDEXED = 2**22


def has_cheap_lengths(reader: Reader, measure: Measure) -> bool:
    """Whether the index gives a window's lengths for less than its blocks would cost."""
    return not measure.longest or len(reader) <= _MOST_INDEXED


def slot_lengths(reader: Reader, measure: Measure, slot: Slot) -> Ints:
    """The lengths that `slot.arrange` takes."""
    column = measure.name
    if not measure.longest:
        return np.zeros(int(slot.blocks.samples.sum()), np.int64)
    if has_cheap_lengths(reader, measure) or column not in reader.manifest.lists:
        return measure.lengths()[slot.indices].astype(np.int64)

    blocks, numbers, lengths = slot.blocks.stored, slot.blocks.numbers.tolist(), []
    for table in reader.decode_each(blocks, numbers, reader.fetch_each(blocks, numbers)):
        if column in table.column_names:
            lengths += [split_list(block)[0] for block in table[column].chunks]
        else:
            lengths.append(np.zeros(len(table), np.int64))
    return np.concatenate(lengths)
