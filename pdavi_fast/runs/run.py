"""One run from files to results: read, embed, train, predict, and write the folder."""

from dataclasses import replace

from pdavi_fast.backbones.embedding import DEFAULT_BACKBONE
from pdavi_fast.backends import get_backend_name
from pdavi_fast.runs.folder import RunFolder
from pdavi_fast.runs.outcome import Outcome
from pdavi_fast.runs.predictions import Predictions
from pdavi_fast.runs.recipe import Recipe
from pdavi_fast.runs.report.page import write_report
from pdavi_fast.storage import format_1
from pdavi_fast.storage.formats import write_json
from pdavi_fast.storage.outputs import METRICS, PREDICTIONS, REPORT
from pdavi_fast.train.adapter import PartialAdapter

METRICS_VERSION = 1


def run(recipe: Recipe, folder: RunFolder, tensorboard: bool = False) -> Outcome | None:
    """Trains on every rank. Rank 0 alone writes, and returns what the run found."""
    ranks = folder.ranks
    ranks.on_first(lambda: folder.claim.check(recipe.input_paths()))
    source, target = recipe.read_domains()
    if recipe.backbone is None and (source.holds_images or target.holds_images):
        recipe = replace(recipe, backbone=DEFAULT_BACKBONE)
    adapter = PartialAdapter(
        recipe.seed,
        recipe.settings,
        read_options=recipe.read_options,
        backbone=recipe.backbone,
        fine_tune=recipe.fine_tune,
        backbone_learning_rate=recipe.backbone_learning_rate,
        device=ranks.device,
        bfloat16=recipe.bfloat16,
        distributed=ranks.count > 1,
    )
    board = None
    if tensorboard and ranks.rank == 0:
        from pdavi_fast.runs.board import Board  # TensorBoard is slow to import

        board = Board(folder.working / "tensorboard")
    task = adapter.embed_task(source, None, replace(target, labels=None))
    folder.begin(recipe, task.source, task.target)
    if folder.resumes_format_1:
        steps = format_1.planned_steps(task.sizes, task.settings)
        task = replace(task, settings=replace(task.settings, steps=steps), centers=replace(task.centers, offset=None))
    adapter.fit_embedded(task, [board, folder.checkpoints] if board else [folder.checkpoints])
    if ranks.rank:
        return None
    before = (task.source, replace(task.target, labels=target.labels))
    after = (source, adapter.features(target)) if recipe.fine_tune else before
    predictions = Predictions.of(adapter, after[1])
    predictions.warn_of_unknown_labels()
    baseline = Predictions.of(adapter, before[1], source_only=True) if task.settings.adapt else None
    outcome = Outcome(adapter, predictions, baseline, get_backend_name(ranks.device))
    if board:
        board.log_outcome(outcome)
    with folder.results() as staging:
        adapter.save(staging)
        predictions.write(staging / PREDICTIONS)
        write_json(staging / METRICS, outcome.metrics(), METRICS_VERSION)
        write_report(staging / REPORT, outcome, recipe, before, after)
    return outcome
