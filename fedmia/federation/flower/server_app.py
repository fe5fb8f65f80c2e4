"""Flower's `ServerApp`."""

from collections.abc import Callable, Mapping

from flwr.app import Context
from flwr.serverapp import Grid as FlowerGrid
from flwr.serverapp import ServerApp

from fedmia.federation.flower.grid import Grid


def create_server_app(serve: Callable[[Grid, Mapping[str, object]], None]) -> ServerApp:
    """Return a `ServerApp` that calls `serve` with the grid and the run's configuration."""
    app = ServerApp()

    @app.main()
    def run_server(grid: FlowerGrid, context: Context) -> None:
        serve(grid, context.run_config)

    return app
