import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from shardfmt import StreamingDataset
from tests.support import write


class Stateless(StreamingDataset):
    """Its iterator has no state, as in the first release."""

    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(("workers", "size"), [(0, 4), (0, None), (2, 4)])
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_torchdata_checkpoint_without_our_state_resumes_in_place(tmp_path, workers, size):
    data = write(tmp_path, ({"n": n} for n in range(30)))

    def loader(kind):
        dataset = kind(data, batch_size=4, shuffle=True)
        return StatefulDataLoader(dataset, batch_size=size, num_workers=workers, collate_fn=str)

    old = loader(Stateless)
    batches = iter(old)
    done = [next(batches) for _ in range(3)]
    new = loader(StreamingDataset)
    new.load_state_dict(old.state_dict())
    assert done + list(new) == list(new) == list(loader(Stateless))
