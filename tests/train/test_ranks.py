"""Two gloo processes on loopback against one process."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from pdavi_fast.method import AdaptationModel, Settings, Sizes
from pdavi_fast.method.settings import PUBLISHED_METHODS
from pdavi_fast.ranks import Ranks
from pdavi_fast.train.adapter import PartialAdapter
from pdavi_fast.train.feeds import FeatureFeed
from pdavi_fast.train.loop import train
from pdavi_fast.train.training import Training
from tests.train.samples import NAMES, blobs
from tests.train.terms import Dann

TASK = blobs(rows=182)  # the target's 91 rows do not split evenly
CPU = torch.device("cpu")


def feed_for(ranks):
    torch.manual_seed(0)
    model = AdaptationModel(Sizes(12, len(NAMES), 182, 91), Settings(steps=60))
    labels = torch.tensor(NAMES.searchsorted(TASK.labels))
    return FeatureFeed(model, source=TASK.source, labels=labels, target=TASK.target, ranks=ranks, seed=0)


def prepared(ranks):
    feed = feed_for(ranks)
    feed.model.prepare(feed.raw_streams())
    rows = feed.model.transform(torch.tensor(TASK.source))
    return rows @ rows.T  # the same whatever signs a projection's axes have


def refreshed(ranks, trained):
    """The model after one more refresh, with every (centres, temperature, threshold) statistic that was summed."""
    feed = feed_for(ranks)
    feed.model.load_state_dict(trained)
    feed.start()
    step, sums = feed.model.refresh_steps[-1], []

    def recording(tensor):
        sums.append(ranks.sum(tensor).clone())
        return sums[-1].clone()

    domains = feed.streams(step)
    feed.model.before_step(step, type(domains)(domains.source, domains.target, recording))
    return {"state": feed.model.state_dict(), "sums": sums}


def discrepancy(ranks, name):
    """An MMD term of a training, on a batch that the ranks share, and its gradient for a factor on the target."""
    model = AdaptationModel(Sizes(12, len(NAMES), 182, 91), Settings(steps=60, mmd_weight=1.0, method="dan"))
    training = Training(FeatureFeed(model, source=[], labels=torch.zeros(0), target=[], ranks=ranks, seed=0))
    source, target, weights = (
        torch.tensor(rows[ranks.share(37)]).float() for rows in (TASK.source, TASK.target, abs(TASK.source[:, 0]))
    )
    factor = torch.ones((), requires_grad=True)
    step = SimpleNamespace(source_latent=source, target_latent=factor * target, source_weights=weights)
    value = training.model.objective.terms[name][0](step)
    value.backward()
    ranks.average_gradients([factor])
    return value.detach(), factor.grad


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    ranks = Ranks.of(CPU, distributed=True)
    torch.manual_seed(0)
    options = {"backbone": nn.Linear(12, 12), "fine_tune": True, "device": "cpu", "distributed": True}
    torch.manual_seed(rank)  # so that each rank's term starts from other weights
    model = PartialAdapter(steps=100, settings=Settings(mmd_weight=0.1), terms={"dann": Dann()}, **options).fit(
        TASK.source, TASK.labels, TASK.target
    )
    results = {
        "prepared": prepared(ranks),
        "refreshed": refreshed(ranks, torch.load(folder / "trained.pt")),
        **{name: discrepancy(ranks, name) for name in ("mmd", "dan")},
        "presets": [
            PartialAdapter(0, name, steps=5, device="cpu", distributed=True)
            .fit(*TASK[:3])
            .predict_proba(TASK.target)
            .tolist()
            for name in PUBLISHED_METHODS
        ],
        "parameters": [*model.model_.parameters(), *model.backbone_.parameters(), *model.terms_["dann"].parameters()],
        "accuracy": float(model.score(TASK.target, TASK.target_labels)),
        "joined": ranks.join(torch.ones(1, 3) if rank else torch.empty(0, 0), 1),
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, feed = tmp_path_factory.mktemp("ranks"), feed_for(Ranks(CPU))
    train(Training(feed), [])
    torch.save(feed.model.state_dict(), folder / "trained.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return feed.model.state_dict(), [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_whole_data_statistics_equal_those_of_one_process(job):
    trained, results = job
    expected = refreshed(Ranks(CPU), trained)
    assert expected["sums"]
    for result in results:
        torch.testing.assert_close(result["refreshed"], expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(result["prepared"], prepared(Ranks(CPU)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["mmd", "dan"])
def test_an_mmd_term_does_not_depend_on_the_number_of_processes(job, name):
    for result in job[1]:
        torch.testing.assert_close(result[name], discrepancy(Ranks(CPU), name), rtol=1e-4, atol=0)


def test_the_ranks_train_one_model(job):
    first, second = job[1]
    torch.testing.assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)
    assert first["presets"] == second["presets"]
    assert first["accuracy"] > 0.9


def test_a_rank_may_have_no_rows(job):
    assert [result["joined"].tolist() for result in job[1]] == [[[1, 1, 1]]] * 2
