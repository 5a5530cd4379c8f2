"""A plain loop over the model's hooks, and data for it."""

import torch

from pdavi_fast.method import AdaptationModel, Chunk, Settings, Sizes, Streams


def blobs(classes=6, target_counts=(40, 40, 40), width=16, source_rows=30, gap=2.0, shift=0.5):
    """Source rows and labels, target rows and labels. The target has `target_counts[y]` rows of class y."""
    centers = gap * torch.randn(classes, width)
    labels = torch.arange(classes).repeat(source_rows)
    truth = torch.arange(len(target_counts)).repeat_interleave(torch.tensor(target_counts))
    source = centers[labels] + torch.randn(len(labels), width)
    return source, labels, centers[truth] + shift * torch.randn(width) + torch.randn(len(truth), width), truth


def streams(source, labels, target, chunk=4096):
    source_parts = (tensor.split(chunk) for tensor in (torch.arange(len(source)), source, labels))
    target_parts = (tensor.split(chunk) for tensor in (torch.arange(len(target)), target))
    return Streams(list(map(Chunk, *source_parts)), list(map(Chunk, *target_parts)))


def build(source, labels, target, classes=None, labeller=None, **settings):
    sizes = Sizes(source.shape[1], classes or int(labels.max()) + 1, len(source), len(target))
    return AdaptationModel(sizes, Settings(**{"steps": 120} | settings), labeller=labeller)


def fit(source, labels, target, classes=None, labeller=None, **settings):
    model = build(source, labels, target, classes, labeller, **settings)
    model.prepare(streams(source, labels, target))
    source, target = model.transform(source), model.transform(target)
    domains, optimizer = streams(source, labels, target), torch.optim.AdamW([model.parameter_group()], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, model.learning_rate_factor)
    for step in range(model.steps):
        model.before_step(step, domains)
        i, j = (torch.randint(len(rows), (model.batch_size,)) for rows in (source, target))
        optimizer.zero_grad()
        model(step, source[i], labels[i], target[j], j)[0].backward()
        optimizer.step()
        schedule.step()
        model.after_step(step)
    model.finish(domains)
    return model


def accuracy(model, rows, truth, **options):
    return float((model.logits(rows, **options).argmax(1) == truth).float().mean())
