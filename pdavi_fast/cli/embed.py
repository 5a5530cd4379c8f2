"""`pdavi-fast embed`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pdavi_fast.backbones.embedding import DEFAULT_BACKBONE, embed_images, naming_all_damaged, timm_backbone
from pdavi_fast.backbones.feature_files import write_npz
from pdavi_fast.data.inputs import read_domain
from pdavi_fast.data.options import ReadOptions
from pdavi_fast.errors import InputError
from pdavi_fast.ranks import Ranks, pick_device, torchrun_group
from pdavi_fast.runs.input_files import image_files, named_paths
from pdavi_fast.storage.outputs import FileClaim
from pdavi_fast.storage.signatures import is_features


def main(
    images: Path,
    out: Path,
    backbone: str = DEFAULT_BACKBONE,
    overwrite: bool = False,
    device: str | None = None,
    **read_options: Any,
) -> None:
    if out.suffix.lower() != ".npz":
        raise InputError(f"{out}: --out must end in .npz")
    domain = read_domain(images, ReadOptions(**read_options))
    if not domain.holds_images:
        raise InputError(f"{images}: holds features already; embed takes a folder or a list of images")
    chosen, inputs = pick_device(device), [*named_paths(images, backbone), *image_files(domain)]
    claim = FileClaim(out, is_features, overwrite)
    with torchrun_group(chosen) as distributed, ExitStack() as stack, naming_all_damaged(domain):
        ranks = Ranks.of(chosen, distributed)
        ranks.on_first(lambda: stack.enter_context(claim.held(inputs)))
        features = embed_images(timm_backbone(backbone).to(chosen), domain, ranks)
        if ranks.rank == 0:
            claim.check()
            write_npz(out, features, backbone)
            print(f"Wrote {features.rows.shape[1]:,} features for each of {len(features):,} images to {out}")
