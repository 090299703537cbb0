import pytest

from robowin import Loader, Mixture
from tests.support.loading import NoisePicker, numbered_windows, plain, with_draw

accelerate = pytest.importorskip("accelerate")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": "pool", "rank": 1, "world_size": 2},
        {"sampler": range(19, -1, -1)},
        pytest.param({"shuffle": True, "workers": "process", "num_workers": 1}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("loads_state", [False, True])
def test_skip_first_batches_gives_the_rest_of_the_epoch_and_the_loader_goes_on(accelerator, options, loads_state):
    with Loader(numbered_windows(), 3, **options) as whole:
        epochs = plain([whole] * 3)
        state = whole.state_dict() | {"epoch": 1, "step": 2}
    with Loader(numbered_windows(), 3, device=accelerator.device, **options) as loader:
        if loads_state:
            loader.load_state_dict(state)
        loader.set_epoch(1)
        rest = accelerator.skip_first_batches(loader, 2)
        assert len(rest) == len(loader) - 2
        assert plain(rest) == epochs[1][2:]
        assert plain(loader) == epochs[2]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Loader(Mixture([numbered_windows()])), "a Mixture"),
        (lambda: Loader(numbered_windows(), sampler=NoisePicker()), "whole batches"),
        (lambda: Loader(range(4), device="meta"), "device"),
        (lambda: Loader(range(4), device_transform=abs), "device_transform"),
    ],
)
def test_skipping_that_would_give_other_batches_is_refused(accelerator, make, named):
    with pytest.raises(ValueError, match=f"{named}, so .*register_for_checkpointing"):
        list(accelerator.skip_first_batches(make(), 1))


def test_a_registered_loader_resumes_with_its_mixture_and_augmentations(accelerator, tmp_path):
    loader = Loader(Mixture([numbered_windows()], length=9, adapter=with_draw), 2, shuffle=True)
    accelerator.register_for_checkpointing(loader)
    list(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path)
    expected = plain([batches, loader])
    accelerator.load_state(tmp_path)
    assert plain([loader] * 2) == expected
