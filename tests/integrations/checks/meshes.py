import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from shardfmt import UsageError, global_count
from tests.integrations.checks.common import ALL, dataset, gathered


def check_a_mesh_or_a_group_decides_which_ranks_share_their_batches(folder):
    def shares(group):
        data = dataset(folder, layout=None, data_parallel=group)
        data.check_ranks()
        copied = pickle.loads(pickle.dumps(data))
        return gathered([row["__index__"] for row in copied if row["__index__"] >= 0])

    tensor, data = (
        init_device_mesh("cpu", s, mesh_dim_names=("dp", "tp")) for s in [(1, 2), (2, 1)]
    )
    hybrid = init_device_mesh("cpu", (1, 2, 1), mesh_dim_names=("dp_replicate", "dp_shard", "cp"))
    for group in (tensor, tensor["dp"], tensor.get_group("dp")):
        first, second = shares(group)
        assert first == second
        assert sorted(first) == ALL
    for group in (data, data["dp"], hybrid, dist.group.WORLD):
        first, second = shares(group)
        assert sorted(first + second) == ALL

    labels = torch.ones(1 + 2 * dist.get_rank(), dtype=torch.bool)
    assert global_count(labels, group=data["dp"]) == 2
    assert global_count(labels, group=tensor["dp"]) == len(labels)
    dataset(folder, data_parallel=data).check_ranks(data["dp"])
    with pytest.raises(UsageError, match="one dimension"):
        global_count(labels, group=data)

    for options, message in [
        ({"data_parallel": init_device_mesh("cpu", (1, 2))}, "only the data-parallel dimension"),
        ({"data_parallel": data, "replication": 2}, "Leave out rank"),
        ({"data_parallel": dist.GroupMember.NON_GROUP_MEMBER}, "belongs to"),
    ]:
        with pytest.raises(UsageError, match=message):
            dataset(folder, **options)
