"""Everything that decides a run's result, as run.json records it."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pdavi_fast.data.domain import Domain
from pdavi_fast.data.inputs import read_domain
from pdavi_fast.data.options import ReadOptions
from pdavi_fast.data.pairs import split_unlabelled
from pdavi_fast.errors import InputError, reading
from pdavi_fast.method import PRESETS, Settings
from pdavi_fast.runs.input_files import named_paths
from pdavi_fast.storage import format_1
from pdavi_fast.storage.formats import read_json
from pdavi_fast.train.adapter import BACKBONE_LEARNING_RATE, chosen_settings

PATHS = ("source", "target", "source_labels", "target_labels", "image_root")


@dataclass(frozen=True)
class Recipe:
    source: str = ""
    target: str = ""
    source_labels: str | None = None
    target_labels: str | None = None
    label_column: str | None = None
    id_column: str | None = None
    image_root: str | None = None
    skip_damaged: bool = False
    encoding: str | None = None
    target_classes: list[str] | None = None
    seed: int = 0
    settings: Settings = field(default_factory=Settings)
    backbone: str | None = None
    fine_tune: bool = False
    backbone_learning_rate: float = BACKBONE_LEARNING_RATE
    bfloat16: bool = False

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        with reading(path, "a run's record"):
            record, version = read_json(path)
            recorded, settings = record["recipe"], record["recipe"]["settings"]
            settings = format_1.upgraded_settings(settings) if version == 1 else settings
            return cls(**recorded | {"settings": Settings(**settings)})

    def changed(self, options: dict[str, Any]) -> "Recipe":
        """With the options that name a field of the recipe or of its settings, or a preset."""
        own, method = (
            {f.name: options[f.name] for f in fields(kind) if f.name in options} for kind in (Recipe, Settings)
        )
        if "backbone" in own and Path(own["backbone"], "config.json").is_file():
            own["backbone"] = str(Path(own["backbone"]).resolve())
        if "preset" in options:  # it replaces only what it and the earlier preset stand for
            replaced = _set_by("literal", "source-only", self.settings.method, options["preset"])
            method = {name: value for name, value in asdict(self.settings).items() if name not in replaced} | method
        try:
            settings = chosen_settings(
                options.get("preset", self.settings), own.get("fine_tune", self.fine_tune), **method
            )
        except ValueError as error:
            raise InputError(str(error)) from error
        return replace(self, **own, settings=settings)

    def as_json(self) -> dict[str, Any]:
        absolute = {name: str(Path(path).absolute()) for name in PATHS if (path := getattr(self, name))}
        return asdict(self) | absolute

    def choices(self) -> dict[str, Any]:
        """Each value that a resumed run must share. Files may move: they are known by their content."""
        values = asdict(self) | asdict(self.settings)
        return {name: value for name, value in values.items() if name not in (*PATHS, "settings")}

    def input_paths(self) -> list[Path]:
        return named_paths(*(getattr(self, name) for name in PATHS), self.backbone)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.among(vars(self))

    def read_domains(self) -> tuple[Domain, Domain]:
        advice = "give a SOURCE and a TARGET, or an earlier run to --resume or be --like"
        if not self.source:
            raise InputError(advice)
        options = self.read_options
        source = read_domain(self.source, options, labels=self.source_labels)
        given: str | Domain | None = self.target
        if not given:
            source, given = split_unlabelled(source, None)
        if given is None:
            raise InputError(f"{advice}; {self.source} has no rows labelled -1 to be the target")
        target = read_domain(given, options, labels=self.target_labels, like=source.schema)
        return source, target.with_classes(self.target_classes) if self.target_classes else target


def _set_by(*presets: str | None) -> set[str]:
    settings = (asdict(PRESETS[name]) for name in presets if name in PRESETS)
    return {name for values in settings for name, value in values.items() if value != getattr(Settings, name)}
