"""The Flower adapter: the only importer of `flwr`."""
