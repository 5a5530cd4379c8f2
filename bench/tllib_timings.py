"""Times each module beside TLlib's, forward and backward, and writes the table in docs/migration.md.

    python -m bench.tllib_timings [--only CDAN MDD] [--rows 36 1024] [--compile]

`tllib` must be importable. Each figure is the median CPU time of interleaved calls on one thread, after one to
warm up. `--rows` and `--compile` leave the page alone.
"""

import argparse
import pkgutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import nn

from bench.pages import fill_page, table

PAGE, ROWS = Path(__file__).parents[1] / "docs" / "migration.md", [36, 1024]
CLASSES, WIDTH, BOTTLENECK, HIDDEN = 31, 2048, 256, 1024
LEAST_ROUNDS, LEAST_SECONDS = 3, 1.0


class Case(NamedTuple):
    build: Callable  # from a function that looks a name up in one library, to a module
    shapes: list  # of a row of each input


class Calling(nn.Module):
    """`call(owner, *inputs)` as a module."""

    def __init__(self, owner, call):
        super().__init__()
        self.owner, self.call = owner, call

    def forward(self, *inputs):
        return self.call(self.owner, *inputs)


def plain(path, shapes, *arguments):
    return Case(lambda find: find(path)(*arguments), shapes)


def discriminator(find, width):
    return find("modules.domain_discriminator:DomainDiscriminator")(width, HIDDEN)


def kernels(find):
    return [find("modules.kernels:GaussianKernel")(alpha=2**k) for k in range(-3, 2)]


def mk_mmd(find):
    return find("alignment.dan:MultipleKernelMaximumMeanDiscrepancy")(kernels(find))


def jmmd(find):
    layers = [kernels(find), [find("modules.kernels:GaussianKernel")(sigma=0.92, track_running_stats=False)]]
    loss = find("alignment.jan:JointMultipleKernelMaximumMeanDiscrepancy")(layers, linear=False)
    return Calling(loss, lambda loss, f_s, g_s, f_t, g_t: loss((f_s, g_s.softmax(1)), (f_t, g_t.softmax(1))))


def adversarial(find):
    return find("alignment.dann:DomainAdversarialLoss")(discriminator(find, BOTTLENECK))


def stepping(find):
    return find("modules.grl:WarmStartGradientReverseLayer")(auto_step=True)


def cdan(width, classes=CLASSES, randomized=False):
    def build(find):
        network = discriminator(find, 1024 if randomized else classes * width)
        loss = find("alignment.cdan:ConditionalDomainAdversarialLoss")
        return loss(network, randomized=randomized, num_classes=classes, features_dim=width)

    return Case(build, [[classes], [width]] * 2)


def iwan(find):
    weights = find("reweight.iwan:ImportanceWeightModule")(discriminator(find, BOTTLENECK))
    return Calling(weights, type(weights).get_importance_weight)


def classifier(find):
    backbone = nn.Identity()
    backbone.out_features = WIDTH
    return Calling(find("alignment.dann:ImageClassifier")(backbone, CLASSES), lambda model, maps: model(maps)[0])


# TLlib's kernel forms every difference of two rows: 4.3 GB for 1,024 rows a side at width 256, and several times over.
CASES = {
    "CDAN, width 2,048, 12 classes": cdan(WIDTH, classes=12),
    "CDAN, width 256": cdan(BOTTLENECK),
    "CDAN, randomized, width 2,048": cdan(WIDTH, randomized=True),
    "CORAL, width 2,048": plain("alignment.coral:CorrelationAlignmentLoss", [[WIDTH]] * 2),
    "BSP, width 2,048": plain("alignment.bsp:BatchSpectralPenalizationLoss", [[WIDTH]] * 2),
    "MK-MMD, 5 kernels, width 16": Case(mk_mmd, [[16]] * 2),
    "JMMD, 5 + 1 kernels, widths 16 and 12": Case(jmmd, [[16], [12]] * 2),
    "DANN, width 256": Case(adversarial, [[BOTTLENECK]] * 2),
    "Reversal, width 256": plain("modules.grl:GradientReverseLayer", [[BOTTLENECK]]),
    "Warm start, width 256": plain("modules.grl:WarmStartGradientReverseLayer", [[BOTTLENECK]]),
    "Warm start with `auto_step`": Case(stepping, [[BOTTLENECK]]),
    "MCC": plain("self_training.mcc:MinimumClassConfusionLoss", [[CLASSES]], 2.5),
    "MDD": plain("alignment.mdd:ClassificationMarginDisparityDiscrepancy", [[CLASSES]] * 4),
    "AFN, width 2,048": plain("normalization.afn:AdaptiveFeatureNorm", [[WIDTH]], 1.0),
    "PADA's class weights": plain("reweight.pada:ClassWeightModule", [[CLASSES]]),
    "IWAN's row weights, width 256": Case(iwan, [[BOTTLENECK]]),
    "Classifier, from maps of 2,048 × 7 × 7": Case(classifier, [[WIDTH, 7, 7]]),
}


def seconds(module, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    start = time.process_time()
    if (value := module(*leaves)).requires_grad:
        value.backward(torch.ones_like(value))
    elapsed = time.process_time() - start
    module.zero_grad()
    return elapsed


def finder(library):
    return lambda path: pkgutil.resolve_name(f"{library}.{path}")


def fill_index_matrices(module, rows):
    """TLlib's MMD would build the same on its first call, which is not timed, in a minute-long Python loop."""
    within, between = (1 - torch.eye(rows)) / (rows * (rows - 1)), torch.full((rows, rows), -1 / rows**2)
    for loss in module.modules():
        if hasattr(loss, "index_matrix"):
            loss.index_matrix = torch.cat([torch.cat([within, between], 1), torch.cat([between, within], 1)])


def speedups(case, rows, compiled):
    modules = [case.build(finder(library)) for library in ("pdavi_fast", "tllib")]
    inputs = [torch.randn(rows, *shape) for shape in case.shapes]
    fill_index_matrices(modules[1], rows)
    if compiled:
        torch.compiler.reset()
        modules.append(torch.compile(modules[1], dynamic=False))
    for module in modules:
        seconds(module, inputs)
    rounds, spent = [], 0.0
    while len(rounds) < LEAST_ROUNDS or spent < LEAST_SECONDS:
        rounds.append([seconds(module, inputs) for module in modules])
        spent += sum(rounds[-1])
    ours, *peers = numpy.median(rounds, axis=0)
    milliseconds = numpy.format_float_positional(1000 * ours, precision=3, fractional=False, trim="-")
    return f"{milliseconds} ms, " + " / ".join(f"{peer / ours:.2f}x" for peer in peers)


def record(name, row):
    """Puts the row in the page's table, which keeps its other rows."""
    rows = {line.split(" | ")[0][2:]: line for line in PAGE.read_text(encoding="utf-8").splitlines()} | {name: row}
    header = table(["Module", *(f"{count:,} rows a side" for count in ROWS)], [])
    fill_page(PAGE, {"timings": "\n".join([header, *(rows[case] for case in CASES if case in rows)])})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="the table's rows that start so")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="a side")
    parser.add_argument("--compile", action="store_true", help="add the speed-up over TLlib under torch.compile")
    options = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(options.only))]
    if not names:
        parser.error(f"--only takes the start of one of: {'; '.join(CASES)}")
    numpy.float = float  # TLlib's warm start calls this, which numpy has dropped
    torch.set_num_threads(1)
    for name in names:
        row = f"| {name} | {' | '.join(speedups(CASES[name], rows, options.compile) for rows in options.rows)} |"
        print(row, flush=True)
        if options.rows == ROWS and not options.compile:
            record(name, row)
