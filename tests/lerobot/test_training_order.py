"""The order and the cache of the loaders that `robowin train` builds."""

import pytest

from tests.support.lerobot_folders import CAMERA, write_folder
from tests.support.trainer_loaders import build_loaders
from tests.support.video_files import shown_numbers

trainer = pytest.importorskip("lerobot.scripts.lerobot_train")
pytestmark = pytest.mark.slow

FRAMES = 2000
TENTH = FRAMES * 32 * 48 * 3 // 10
ACT = ["--policy.type=act", "--policy.chunk_size=4", "--policy.n_action_steps=4"]
DROPPING = ["--policy.type=diffusion", "--policy.drop_n_last_frames=7"]
POOL = ["--shuffle=pool", "--pool-size=128"]


@pytest.fixture(autouse=True)
def no_help_texts(monkeypatch):
    from draccus.wrappers import docstring

    monkeypatch.setattr(docstring, "get_attribute_docstring", lambda *_: docstring.AttributeDocString())


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Keyframes are 50 frames apart."""
    options = {"sc_threshold": "0", "bf": "0"}
    root = write_folder(tmp_path_factory.mktemp("long"), lengths=[100] * 20, gop=50, options=options)
    common = ["--batch_size=12", "--num_workers=0", "--seed=5", f"--output_dir={root / 'unused'}"]
    return lambda *flags, **place: build_loaders(root, *common, *flags, **place)


def read_indices(loader):
    return [batch["index"].tolist() for batch in loader]


def measure_hit_rate(dataset, loader):
    before = dataset.cache_info()
    for batch in loader:
        assert shown_numbers(batch[CAMERA]) == batch["index"].tolist()
    after = dataset.cache_info()
    return (after.hits - before.hits) / (after.hits + after.misses - before.hits - before.misses)


@pytest.mark.parametrize(
    ("flags", "place", "least"),
    [
        ([], {}, 0.8),
        (["--num_workers=1"], {}, 0.7),
        ([], {"rank": 1, "world_size": 2}, 0.8),
        (POOL, {}, 0.91),
        (POOL, {"rank": 1, "world_size": 2}, 0.91),
    ],
    ids=["uniform", "a spawned worker", "a rank", "pool", "a rank's pool"],
)
def test_a_tenth_of_the_frames_give_most_of_the_hits(build, flags, place, least):
    dataset, loader, held_out = build(*ACT, f"--cache={TENTH}", "--dataset.eval_split=0.1", *flags, **place)
    assert measure_hit_rate(dataset, loader) > least
    assert sum(map(len, read_indices(held_out))) == FRAMES // 10
    assert measure_hit_rate(dataset, loader) > least
    assert dataset.cache_info().size_bytes <= TENTH


def test_the_order_is_lerobots_in_every_epoch(build):
    episodes = [1, 4, 5, 17]
    _, loader, _ = build(*DROPPING, f"--dataset.episodes={episodes}", f"--cache={TENTH}")
    bounds = range(0, FRAMES + 1, 100)
    stock = trainer.EpisodeAwareSampler(bounds[:-1], bounds[1:], episodes, 0, 7, shuffle=True, seed=5)
    for _ in range(2):
        assert [index for batch in read_indices(loader) for index in batch] == list(stock)


def test_ranks_get_their_own_runs_of_the_frames_that_lerobot_would_use(build):
    shares = [read_indices(build(*DROPPING, *POOL, rank=rank, world_size=2)[1]) for rank in range(2)]
    assert [[len(batch) for batch in share] for share in shares] == [[12] * 78] * 2
    first, second = ({index for batch in share for index in batch} for share in shares)
    assert sorted([*first, *second]) == [index for index in range(FRAMES) if index % 100 < 93]
    assert sum(index + 1 in first for index in first) > 0.9 * len(first)


@pytest.mark.parametrize("place", [{}, {"rank": 2, "world_size": 3}], ids=["alone", "a rank"])
def test_a_pool_resumes_exactly_in_a_later_epoch(build, place):
    flags = [*ACT, *POOL, "--dataset.episodes=[0,1,2,3,4]"]
    loader = build(*flags, **place)[1]
    epochs = [read_indices(loader) for _ in range(3)]
    assert len(epochs[0]) == len(loader) and epochs[0] != epochs[1]
    resumed = build(*flags, **place, step=len(loader) + 5)[1]
    assert [read_indices(resumed) for _ in range(2)] == [epochs[1][5:], epochs[2]]
