import pytest
import torch
import torch.nn.functional as F

from uniform_prior.tasks.memory import FeatureMemory


def test_it_equals_a_naive_record_of_the_newest_images():
    memory, record = FeatureMemory(8), {}
    for step in range(30):
        positions, features = torch.randperm(14)[:3].tolist(), torch.randn(3, 4)
        memory.remember(positions, features)
        record.update(zip(positions, F.normalize(features), strict=True))
        held = memory.state_dict()["positions"].tolist()
        assert len(held) == min(8, len(record))
        assert set(held[-3:]) == set(positions)
        record = {position: record[position] for position in held}
        for position, found in zip(held, memory.nearest(held, 20), strict=True):
            assert found == sorted(set(held) - {position}, key=lambda other: -record[other] @ record[position])
        if step % 7 == 0:
            state, memory = memory.state_dict(), FeatureMemory(8)
            memory.load_state_dict(state)


def test_a_smaller_memory_loads_the_newest_entries():
    large, small = FeatureMemory(5), FeatureMemory(2)
    large.remember([4, 1, 3], torch.eye(3))
    small.load_state_dict(large.state_dict())
    torch.testing.assert_close(small.state_dict(), {"positions": torch.tensor([1, 3]), "features": torch.eye(3)[1:]})


def test_features_of_another_width_are_refused():
    memory = FeatureMemory(5)
    memory.remember([0], torch.ones(1, 3))
    with pytest.raises(ValueError, match=r"4 wide.*3 wide"):
        memory.remember([0], torch.ones(1, 4))
