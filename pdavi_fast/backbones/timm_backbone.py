"""Any timm model as a feature extractor, with the preprocessing it was trained for."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timm
import timm.data
import torch
from torch import Tensor, nn
from torchvision import transforms

from pdavi_fast.data.images import load_image
from pdavi_fast.errors import InputError

PREPROCESSING = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")


class TimmBackbone(nn.Module):
    """`name` is a timm model's name, "hf-hub:OWNER/MODEL", or a folder with a timm model's config and weights."""

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        self.name = f"local-dir:{Path(name).resolve()}" if Path(name, "config.json").is_file() else name
        try:
            with torch.random.fork_rng(devices=[]):
                self.model = timm.create_model(self.name, pretrained=pretrained, num_classes=0).eval()
        except Exception as error:  # timm and the hub share no error type
            raise InputError(f"backbone {name!r} cannot be loaded ({error})") from error
        self.config = timm.data.resolve_model_data_config(self.model)
        self._preprocess = timm.data.create_transform(**self.config)
        # Mild crops: the object must stay in view for its pseudo-label to hold.
        interpolation = transforms.InterpolationMode(self.config["interpolation"])
        self._augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(self.config["input_size"][1:], (0.5, 1.0), interpolation=interpolation),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(self.config["mean"], self.config["std"]),
            ]
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels.contiguous(memory_format=torch.channels_last))  # the faster layout for convolutions

    def pixels(self, paths: Iterable[Path], augment: bool = False) -> Tensor:
        """A batch (n, 3, height, width) of the files, decoded on as many threads as torch uses."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            if augment:  # draws from torch's generator, so it stays on this thread, in order
                return torch.stack([self._augment(image) for image in pool.map(load_image, paths)])
            return torch.stack(list(pool.map(lambda path: self._preprocess(load_image(path)), paths)))

    def digest(self) -> str:
        """A hash of everything that decides an image's features."""
        return next(self.digests())

    def digests(self) -> Iterator[str]:
        """That hash, then the others that 0.1.0 gave this backbone: timm has lists or tuples, by version and source."""
        config = {name: self.config[name] for name in PREPROCESSING}
        tuples = {name: tuple(value) for name, value in config.items() if isinstance(value, list)}
        spellings = [config | tuples, *(config | {"input_size": kind(config["input_size"])} for kind in (tuple, list))]
        architecture = self.model.pretrained_cfg["architecture"]  # type: ignore[index]
        for text in dict.fromkeys(repr((architecture, spelling)) for spelling in spellings):
            digest = hashlib.sha256(text.encode())
            for weight in self.model.state_dict().values():
                digest.update(weight.cpu().contiguous().numpy().data)
            yield digest.hexdigest()
