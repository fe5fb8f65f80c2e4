"""The types that an attack, a defense, a split or a data set receives or returns."""

from fedmia.attacks.active.protocols import ActiveRun
from fedmia.attacks.base import History, PreviousTrial
from fedmia.attacks.context import AttackContext, AuxiliaryRows
from fedmia.attacks.evidence import Evidence, PublicSetup, RecordStatistics
from fedmia.attacks.learned import StackedScores
from fedmia.attacks.query_views import LabelView, NetworkView, QueryView, RecordView
from fedmia.attacks.round_attack import ScoreAccumulator
from fedmia.data.datasets import DatasetSpec, register_dataset
from fedmia.data.table import Table
from fedmia.defenses.attack_variants import AttackVariant
from fedmia.defenses.base import PredictionContext
from fedmia.defenses.gaussian import GaussianDefense
from fedmia.defenses.service_context import ServiceContext
from fedmia.federation.views import (
    InformedView,
    ModelView,
    ParticipantView,
    ServerView,
    SumView,
    WeightsView,
)
from fedmia.game.split import MembershipSplit, Role
from fedmia.game.split_registry import register_split
from fedmia.privacy.mechanism import Guarantee, Mechanism
from fedmia.training.frozen_model import FrozenModel
from fedmia.training.hooks import SubstituteDataset
from fedmia.training.input_transform import InputTransform, InputTransformTrainer
from fedmia.training.preparation import DatasetPreparationContext
from fedmia.training.step import Step

__all__ = [
    "ActiveRun",
    "AttackContext",
    "AttackVariant",
    "AuxiliaryRows",
    "DatasetPreparationContext",
    "DatasetSpec",
    "Evidence",
    "FrozenModel",
    "GaussianDefense",
    "Guarantee",
    "History",
    "InformedView",
    "InputTransform",
    "InputTransformTrainer",
    "LabelView",
    "Mechanism",
    "MembershipSplit",
    "ModelView",
    "NetworkView",
    "ParticipantView",
    "PredictionContext",
    "PreviousTrial",
    "PublicSetup",
    "QueryView",
    "RecordStatistics",
    "RecordView",
    "Role",
    "ScoreAccumulator",
    "ServerView",
    "ServiceContext",
    "StackedScores",
    "Step",
    "SubstituteDataset",
    "SumView",
    "Table",
    "WeightsView",
    "register_dataset",
    "register_split",
]
