"""`group=` on two and three gloo processes on loopback, under DDP, against one process."""

import copy
import pickle
from datetime import timedelta
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import pdavi_fast as pf
from pdavi_fast.backends.torch.row_pairs import RowPairs
from pdavi_fast.ops.group import compute_band
from tests.support import assert_all_within, assert_within

ROWS = 230, 190
# Where each rank's source and target rows end. Of three, one has no source rows and one has no rows at all.
ROW_BOUNDARIES = {2: [(0, 0), (31, 150), ROWS], 3: [(0, 0), (0, 77), (0, 77), ROWS]}


def make_batch(boundaries=((0, 0), ROWS), rank=0):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(rows, 5, generator=generator) for rows in ROWS)
    source, target = map(slice, boundaries[rank], boundaries[rank + 1])
    return x[source], (1.5 * y + 0.5)[target], (torch.arange(ROWS[0]) % 4)[source]


def make_kernels():
    return [pf.GaussianKernel(alpha=0.5), pf.LaplaceKernel(alpha=2.0)]


class Model(nn.Module):
    def __init__(self, name, group):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.group, self.features, self.head = name, group, nn.Linear(5, 6), nn.Linear(6, 4)
        self.sigma = nn.Parameter(torch.tensor(2.0))
        learned = pf.GaussianKernel(self.sigma, track_running_stats=False)
        self.mk_mmd = pf.MultipleKernelMaximumMeanDiscrepancy([*make_kernels(), learned], group=group)
        self.linear = pf.MultipleKernelMaximumMeanDiscrepancy(make_kernels(), linear=True, group=group)
        self.jmmd = pf.JointMultipleKernelMaximumMeanDiscrepancy(
            [make_kernels(), make_kernels()], linear=False, group=group
        )
        self.lmmd = pf.LocalMaximumMeanDiscrepancy(make_kernels(), group=group)

    def forward(self, x, y, labels):
        x, y = self.features(x), self.features(y)
        return LOSSES[self.name](self, x, y, self.head(x).softmax(1), self.head(y).softmax(1), labels)


def penalty(m, x, y, *_):
    """Second derivatives, through the gradient of a factor that every rank shares."""
    value = pf.mmd(x, y * m.sigma, sigmas=[2.0], unbiased=True, group=m.group)
    return torch.autograd.grad(value, m.sigma, create_graph=True)[0]


LOSSES = {
    "mmd": lambda m, x, y, *_: pf.mmd(x, y, group=m.group),
    "weighted": lambda m, x, y, p, q, _: pf.mmd(
        x, y, x_weight=p[:, 0], y_weight=q[:, 1], sigmas=m.sigma, unbiased=True, group=m.group
    ),
    "energy": lambda m, x, y, *_: pf.mmd(x, y, kernel="energy", group=m.group),
    "polynomial": lambda m, x, y, p, q, _: pf.mmd(
        x, y, kernel="polynomial", x_weight=p[:, 0], y_weight=q[:, 1], unbiased=True, group=m.group
    ),
    "class_mmd": lambda m, x, y, p, q, _: pf.class_mmd(x, y, p, q, group=m.group).square().sum(),
    "mk_mmd": lambda m, x, y, *_: m.mk_mmd(x, y),
    "linear": lambda m, x, y, *_: m.linear(x, y),
    "jmmd": lambda m, x, y, p, q, _: m.jmmd([x, p], [y, q]),
    "lmmd": lambda m, x, y, _, q, labels: m.lmmd(x, y, labels, q),
    "penalty": penalty,
}


def run_training_step(model, batch):
    value = model(*batch)
    value.backward()
    return [value.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])]


def count_computed_pairs(x, y, group):
    block_sizes, compute_statistics = [], RowPairs.compute_statistics

    def record_block(*arguments):
        block = compute_statistics(*arguments)
        block_sizes.append(block.values.numel())
        return block

    with (
        pf.use_backend("torch"),
        mock.patch.object(RowPairs, "compute_statistics", record_block),
        mock.patch("pdavi_fast.backends.blocks.CPU_BLOCK_ELEMENTS", 6000),
    ):
        pf.mmd(x.requires_grad_(), y, group=group).backward()
    return sum(block_sizes)


def collect_results(group):
    batch = x, y, _ = make_batch(ROW_BOUNDARIES[group.size()], group.rank())
    results = {}
    for name in LOSSES:
        ddp = nn.parallel.DistributedDataParallel(Model(name, group), process_group=group, find_unused_parameters=True)
        results[name] = run_training_step(ddp, batch)
    loss = pf.MultipleKernelMaximumMeanDiscrepancy(make_kernels(), group=group)
    forms = [copy.deepcopy(loss), torch.compile(loss, backend="aot_eager")]
    forms += [pickle.loads(pickle.dumps(loss))] if group is dist.group.WORLD else []
    results["forms"] = [form(x, y) for form in forms]
    results["equal"] = pf.mmd(y, y.flip(0), group=group)
    results["half"] = pf.mmd(x.bfloat16(), y.bfloat16(), group=group)
    # A rank with no rows may pass tensors that no graph leads to.
    own = y.clone().requires_grad_(len(y) > 0)
    pf.mmd(x, own, group=group).backward()
    results["rows"] = own.grad if len(y) else own
    results["pairs"] = count_computed_pairs(x, y, group)
    with pytest.raises(ValueError, match="every rank of group must pass the same dtype and columns"):
        pf.mmd(x[:, group.rank() :], y[:, group.rank() :], group=group)
    return results


def run_worker(rank, output_directory):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{output_directory}/rendezvous", timedelta(minutes=2), rank=rank, world_size=3
    )
    pair = dist.new_group([1, 2])
    torch.save(
        {3: collect_results(dist.group.WORLD), 2: collect_results(pair) if rank else None},
        output_directory / f"{rank}.pt",
    )
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("group")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_worker, (output_directory,), nprocs=3)
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(3)]


@pytest.fixture(params=[2, 3])
def ranks(request, job):
    return [results[request.param] for results in job[-request.param :]]


@pytest.mark.parametrize("name", LOSSES)
def test_the_value_and_the_parameters_gradients_are_those_of_one_process(ranks, name):
    x, y, labels = make_batch()
    value, gradient = run_training_step(Model(name, None).double(), [x.double(), y.double(), labels])
    values = torch.stack([results[name][0] for results in ranks])
    assert_within(values.mean(), value, 1e-5)
    assert name == "penalty" or len(values.unique()) == 1
    assert_all_within([results[name][1] for results in ranks], [gradient] * len(ranks), 1e-4)


def test_copied_pickled_and_compiled_modules_keep_their_group(ranks):
    expected = pf.MultipleKernelMaximumMeanDiscrepancy(make_kernels())(*make_batch()[:2])
    for results in ranks:
        assert_all_within(results["forms"], [expected] * len(results["forms"]), 1e-5)


def test_equal_sides_and_half_inputs(ranks):
    x, y, _ = make_batch()
    assert [results["equal"] for results in ranks] == [0] * len(ranks)
    assert_within(ranks[0]["half"], pf.mmd(x.bfloat16().double(), y.bfloat16().double()), 1e-5)


def test_the_rows_get_their_gradient_times_the_number_of_ranks(ranks):
    x, y, _ = make_batch()
    (expected,) = torch.autograd.grad(pf.mmd(x, y.requires_grad_()), y)
    assert_within(torch.cat([results["rows"] for results in ranks]), len(ranks) * expected, 1e-4)


def test_each_rank_computes_its_share_of_the_pairs(ranks):
    share = sum(ROWS) ** 2 / len(ranks)  # of half the matrix, in the forward and the backward pass
    assert [results["pairs"] for results in ranks] == pytest.approx([share] * len(ranks), rel=0.03)


@pytest.mark.parametrize(("rows", "count"), [(2, 5), (72, 8), (100_001, 64)])
def test_the_bands_cover_every_row_once(rows, count):
    bands = [compute_band(rows, rank, count) for rank in range(count)]
    assert (bands[0][0], bands[-1][1]) == (0, rows)
    assert all(first <= end == following for (first, end), (following, _) in pairwise(bands))
