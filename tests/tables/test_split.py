import numpy as np
import pytest

from robowin import open_table


def table_of(ids):
    return open_table({"episode_index": ids, "frame_index": np.zeros(len(ids), int)})


def held_out(table, share=0.2, seed=0):
    return table.split(share, seed)[1].episodes.ids.tolist()


def test_the_split_is_the_same_in_every_release():
    assert held_out(table_of(range(20))) == [0, 4, 5, 8]
    assert held_out(table_of(range(20)), seed=np.int64(1)) == [2, 5, 9, 13]
    assert held_out(table_of(["cup", "fork", "plate", "spoon", "tasse à thé"]), 0.4) == ["plate", "spoon"]


@pytest.mark.parametrize("seed", range(3))
def test_dropping_an_episode_moves_at_most_one_other(seed):
    whole = table_of(range(81))
    before = set(held_out(whole, seed=seed))
    assert len(before) == 16
    for dropped in range(81):
        after = held_out(whole.select(set(range(81)) - {dropped}), seed=seed)
        assert len(before.symmetric_difference(after) - {dropped}) <= 1


def test_a_larger_share_holds_out_the_same_episodes_and_more():
    table = table_of(range(50))
    assert set(held_out(table, 0.1)) < set(held_out(table, 0.3))


@pytest.mark.parametrize(("share", "seed"), [("0.2", 0), (1, 0), (0.2, None), (0.2, 0.5), (0.2, -1)])
def test_a_bad_share_or_seed_is_refused(share, seed):
    with pytest.raises(ValueError, match=r"share|seed"):
        table_of(range(5)).split(share, seed)


@pytest.mark.parametrize("episodes", [np.array([True, False, True]), "12", 1])
def test_select_takes_only_a_list_of_ids(episodes):
    with pytest.raises(ValueError, match=r"bools|must be a list"):
        table_of(range(3)).select(episodes)
