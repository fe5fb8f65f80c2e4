"""The `FrameworkAdapter` for Flower."""

from flwr.app import MetricRecord, RecordDict

from fedmia.core.arrays import FloatArray
from fedmia.federation.flower.instructions import get_proximal_mu
from fedmia.federation.flower.messages import MessageCodec
from fedmia.federation.flower.server import FlowerServer
from fedmia.federation.settings import FederationSettings
from fedmia.federation.spec import FederationSpec
from fedmia.models.mlp import ModelSpec

_VARIATE_KEY = "control-variate"


class FlowerAdapter:
    """Requests and replies are `RecordDict`s with the keys `arrays`, `config` and `metrics`."""

    def __init__(self, model_spec: ModelSpec, settings: FederationSettings) -> None:
        self._codec = MessageCodec.from_spec(model_spec, settings)

    def create_server(
        self, federation: FederationSpec, initial_weights: FloatArray
    ) -> FlowerServer:
        return FlowerServer(federation, self._codec, initial_weights)

    def read_weights(self, content: RecordDict) -> FloatArray:
        return self._codec.read_weights(content)

    def read_proximal_mu(self, request: RecordDict) -> float:
        return get_proximal_mu(request)

    def read_variate(self, request: RecordDict) -> FloatArray | None:
        record = request.array_records.get(_VARIATE_KEY)
        return None if record is None else self._codec.decode_weights(record)

    def add_variate(self, request: RecordDict, variate: FloatArray) -> RecordDict:
        return RecordDict({**request, _VARIATE_KEY: self._codec.encode_weights(variate)})

    def replace_weights(self, content: RecordDict, weights: FloatArray) -> RecordDict:
        return RecordDict({**content, "arrays": self._codec.encode_weights(weights)})

    def create_reply(self, weights: FloatArray, reported_count: int) -> RecordDict:
        metrics = MetricRecord({"num-examples": reported_count})
        return RecordDict({"arrays": self._codec.encode_weights(weights), "metrics": metrics})
