"""The transports in this process. They import Flower only if a study needs its messages."""

from collections.abc import Sequence

from fedmia.federation.client import InProcessTransport
from fedmia.federation.spec import FederationSpec
from fedmia.federation.transport import FrameworkAdapter, Transport
from fedmia.training.trainer import Trainer


def create_in_process_transport(
    trainer: Trainer, federations: Sequence[FederationSpec]
) -> InProcessTransport:
    """Return a transport that trains the clients as stacks, without mods."""

    def create_adapter() -> FrameworkAdapter:
        from fedmia.federation.flower.adapter import FlowerAdapter

        return FlowerAdapter(trainer.model_spec, federations[0].settings)

    return InProcessTransport(trainer, federations, create_adapter)


def create_local_transport(trainer: Trainer, federations: Sequence[FederationSpec]) -> Transport:
    """Return a transport that trains the clients as stacks unless they have mods."""
    if not federations[0].settings.mods:
        return create_in_process_transport(trainer, federations)
    # A mod wraps one message of one client, which rules out stacking.
    from fedmia.federation.flower.grid import GridTransport, LocalGrid

    node_count = len(federations) * len(federations[0].members)
    return GridTransport(LocalGrid(node_count), trainer, federations)
