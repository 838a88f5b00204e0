import gc

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def quick_runs():
    """Tiny matrix products are slower on several threads, and each run's garbage collection would scan every import."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_loss_curve(monkeypatch):
    """Drawing it takes longer than a tiny run does."""
    monkeypatch.setattr("draftwood.cli.train.draw_losses", lambda *_: None)
