"""The scenario: all settings that determine a study's results."""

import json
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator

from fedmia.attacks import Attack
from fedmia.config.audit_settings import AuditSettings
from fedmia.config.defense_grid import DefenseGrid
from fedmia.config.overrides import apply_overrides, flatten_keys
from fedmia.config.recommendation_settings import RecommendationSettings
from fedmia.core.errors import InputError
from fedmia.core.settings import Settings, convert_validation_errors
from fedmia.core.user_code import resolve_reference
from fedmia.data.readers.frames import Frame
from fedmia.data.settings import DataSettings
from fedmia.defenses.base import NoDefense
from fedmia.defenses.combination import CompositeDefense
from fedmia.federation.settings import FederationSettings
from fedmia.game.settings import GameSettings, SubpopulationSettings
from fedmia.models.settings import ModelSettings
from fedmia.training.settings import TrainingSettings

_BUILTIN_SCENARIO_DIRECTORY = Path(str(files("fedmia"))) / "scenarios"
_MAX_DEPTH = 32
_CODE_KEYS = (
    ".strategy",
    ".strategy.kind",
    ".strategy.path",
    ".mods",
    ".factory",
    ".federation.train",
)


class Scenario(Settings):
    """The settings of a study. A section may be a dictionary with the scenario file's keys."""

    seed: int = Field(0, ge=0)
    """Seeds every random stream."""
    trials: int = Field(20, ge=1, le=100_000)
    """The number of counted trials. Fewer than 5 give no verdict."""
    warmup: int | None = Field(None, ge=1, le=10_000)
    """The number of uncounted initial trials, from which the attacks learn. By default 1, or 4 with
    a learned attack, or 16 with one that needs reference models."""
    history: int = Field(64, ge=1, le=10_000)
    """The maximum number of previous trials that an attack uses."""
    candidates: int = Field(5000, ge=2)
    """The maximum number of rows that an expensive attack scores."""
    attacks: tuple[Annotated[SerializeAsAny[Attack], BeforeValidator(Attack.from_config)], ...] = (
        Attack.from_config("loss"),
    )
    """Names, or tables like `{ kind = "update_cosine", observer = "server" }`. A bare name means
    the observer `model`. By default `loss`."""
    combine: bool = True
    """Whether an observer with several attacks also runs `combined`."""
    prior: float = Field(0.5, gt=0, lt=1)
    """The share of members that `attack_accuracy`, `precision` and `f1` assume."""
    data: DataSettings
    subpopulations: SubpopulationSettings = SubpopulationSettings()
    game: GameSettings = GameSettings()
    federation: FederationSettings = FederationSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = Field(TrainingSettings(), validate_default=True)
    defenses: tuple[DefenseGrid, ...] = ((CompositeDefense((NoDefense(),)),),)
    """The defenses to compare. A list in a `[[defenses]]` entry expands to one cell per value, and
    `with` holds additional defenses for the same cells. By default `none`."""
    audit: AuditSettings | None = None
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Values for any dotted key, crossed with each other and with the defenses."""
    tuning: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None
    """Values for dotted keys, of which each cell uses the combination with the best utility. An
    empty table searches the learning rate, the clip, `data.scaling`, and unless `model.hidden` is
    set, a model without hidden layers. `false` disables tuning."""
    recommendation: RecommendationSettings = RecommendationSettings()

    def __init__(self, /, **raw_values: Any) -> None:
        """Validate the scenario's keys, which are passed as keyword arguments.

        Raises:
            InputError: A setting is invalid. It lists all errors.
        """
        _check_depth(raw_values)
        raw_values = _convert_to_python(raw_values)
        try:
            with convert_validation_errors():
                super().__init__(**raw_values)
        except InputError:
            # A required setting may be present only in the sweep.
            first_cell_values = _apply_first_sweep_values(raw_values)
            if first_cell_values is None:
                raise
            with convert_validation_errors():
                super().__init__(**first_cell_values)

    @classmethod
    def from_file(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read a scenario. Relative paths in the file are resolved against its directory.

        Args:
            path: A TOML file, a `run.json`, or the name of a built-in scenario.
            overrides: Values by dotted key, as for `--set`.

        Raises:
            InputError: The file cannot be read or parsed, or a setting is invalid.
        """
        path = Path(path)
        builtin_path = _BUILTIN_SCENARIO_DIRECTORY / f"{path}.toml"
        if not path.is_file() and not path.is_absolute() and builtin_path.is_file():
            path = builtin_path
        try:
            text = path.read_text(encoding="utf-8-sig")
            raw_values = (
                json.loads(text)["scenario"] if path.suffix == ".json" else tomllib.loads(text)
            )
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except RecursionError:
            raise InputError(f"{path} is nested more than {_MAX_DEPTH} levels deep") from None
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not TOML in UTF-8, or a run.json: {error}") from None
        _check_depth(raw_values)
        return cls.from_dict(
            apply_overrides(_resolve_paths(raw_values, path.parent), overrides or {})
        )

    @classmethod
    def from_dict(cls, raw_values: Mapping[str, Any]) -> Self:
        """Create a scenario from a mapping with the structure of a scenario file.

        Raises:
            InputError: A setting is invalid. It lists all errors.
        """
        return cls(**{str(key): value for key, value in raw_values.items()})

    def replace(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with some values replaced.

        Args:
            overrides: Values by dotted key, as for `--set`, such as `{"game.kind": "iid"}`.

        Raises:
            InputError: A key is unknown or a setting is invalid.
        """
        defenses = [
            defense
            for grid in self.defenses
            for composite in grid
            for defense in composite.defenses
        ]
        for settings in (*self.attacks, *defenses):
            settings.require_current_class()
        return self.from_dict(apply_overrides(self.model_dump(exclude_unset=True), overrides))

    @property
    def trains_with_user_code(self) -> bool:
        """Whether the model or the local training function is the user's."""
        return bool(self.model.factory or self.federation.train)

    def to_json(self) -> Any:
        """Return the scenario as JSON-compatible values, with absolute paths.

        Defaults are included except in swept or tuned sections, where they may depend on the cell.
        """
        swept_sections = {key.split(".")[0] for key in (*self.sweep, *(self.tuning or ()))}
        if swept_sections & {"data", "model"}:  # They determine defaults in these sections.
            swept_sections |= {"model", "training"}
        if self.tuning == {}:  # The default search keeps an architecture that is set explicitly.
            swept_sections.add("model")
        unset_fields = {
            name: set(type(section).model_fields) - section.model_fields_set
            for name, section in self
            if name in swept_sections and isinstance(section, Settings)
        }
        dump = self.model_dump_json(fallback=str, exclude=unset_fields)
        return _resolve_paths(json.loads(dump), Path.cwd())

    @field_validator("model")
    @classmethod
    def _set_default_trainable(cls, model: ModelSettings, info: ValidationInfo) -> ModelSettings:
        data = info.data.get("data")
        is_language_model = data is not None and data.task_name == "language_model"
        return _replace_default(model, "trainable", "lora") if is_language_model else model

    @field_validator("training")
    @classmethod
    def _set_default_rate(cls, training: TrainingSettings, info: ValidationInfo) -> Any:
        factor = info.data["model"].learning_rate_factor if "model" in info.data else 1
        default_rate = TrainingSettings(optimizer=training.optimizer).learning_rate
        return _replace_default(training, "learning_rate", round(factor * default_rate, 12))

    @field_validator("attacks")
    @classmethod
    def _validate_attacks(cls, attacks: tuple[Attack, ...]) -> tuple[Attack, ...]:
        if not 0 < len(attacks) == len(set(attacks)):
            raise ValueError("must list at least 1 attack, without duplicates")
        return attacks

    @field_validator("defenses", mode="before")
    @classmethod
    def _validate_defense_list(cls, entries: Any) -> Any:
        if not isinstance(entries, list | tuple) or not entries:
            raise ValueError("must be a non-empty list. Write [[defenses]] above each entry.")
        return entries

    @field_validator("sweep", "tuning", mode="before")
    @classmethod
    def _flatten_table(cls, table: Any) -> Any:
        if isinstance(table, dict):
            return dict(flatten_keys(table))
        return None if table is False else table


def _replace_default[Section: Settings](section: Section, name: str, value: Any) -> Section:
    """Set the field `name` unless the user did. It stays unset, so a sweep resolves it again."""
    if name in section.model_fields_set:
        return section
    copy = section.model_copy(update={name: value})
    copy.model_fields_set.discard(name)
    return copy


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(f"the scenario is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _apply_first_sweep_values(raw_values: dict[str, Any]) -> dict[str, Any] | None:
    sweep = raw_values.get("sweep")
    if not isinstance(sweep, dict):
        return None
    values = {key: item[0] for key, item in flatten_keys(sweep) if isinstance(item, list) and item}
    try:
        return {**apply_overrides(raw_values, values), "sweep": sweep}
    except InputError:
        return None


def _convert_to_python(value: Any, key: str = "") -> Any:
    """Convert NumPy and pandas values, wrapping a DataFrame so that it is never serialized."""
    if key.endswith(".args"):
        return value
    if isinstance(value, dict):
        return {name: _convert_to_python(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | pd.Series | pd.Index):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(_convert_to_python(item, key) for item in value)
    return Frame.from_value(value) if isinstance(value, pd.DataFrame) else value


def _resolve_paths(value: Any, directory: Path, key: str = "") -> Any:
    """Resolve every data path and code reference, including swept ones, against `directory`."""
    if isinstance(value, dict):
        return {
            name: _resolve_paths(item, directory, f"{key}.{name}") for name, item in value.items()
        }
    if isinstance(value, list):
        return [_resolve_paths(item, directory, key) for item in value]
    if isinstance(value, str) and key.endswith(".data.path"):
        return str((directory / Path(value).expanduser()).absolute())
    if isinstance(value, str) and key.endswith(".model.name") and (directory / value).is_dir():
        return str((directory / value).absolute())
    if isinstance(value, str) and key.endswith(_CODE_KEYS):
        return resolve_reference(value, directory)
    return value
