"""Renders only the figures that the output directory's cache does not contain."""

from collections.abc import Sequence
from pathlib import Path

from fedmia.core.process_pool import map_in_order
from fedmia.report.figures import FILE_FORMATS, Panel
from fedmia.storage.blob_cache import BlobCache, compute_blob_key

_LIBRARIES = ("matplotlib", "fonttools", "pandas", "numpy")


def load_or_render_figures(
    figures: Sequence[Sequence[Panel]], cache_directory: Path, workers: int
) -> list[dict[str, bytes]]:
    """Return each figure's file contents by format, and delete all other figures from the cache.

    Args:
        figures: The panels of each figure.
        cache_directory: The cache of a locked output directory.
        workers: The maximum number of processes that render figures.
    """
    cache = BlobCache(cache_directory / "figures")
    keys = [_compute_figure_key(panels) for panels in figures]
    contents = {key: _load_figure(cache, key) for key in keys}
    missing = {key: panels for key, panels in zip(keys, figures, strict=True) if not contents[key]}
    if missing:
        from fedmia.report.rendering import render_figure  # Imports matplotlib.

        rendered = map_in_order(render_figure, list(missing.values()), workers=workers)
        contents.update(zip(missing, rendered, strict=True))
    for key in missing:
        for file_format, content in contents[key].items():
            cache.save(f"{key}.{file_format}", content)
    cache.prune({f"{key}.{file_format}" for key in keys for file_format in FILE_FORMATS})
    return [contents[key] for key in keys]


def _load_figure(cache: BlobCache, key: str) -> dict[str, bytes]:
    """Return the contents by format, or an empty dictionary if any format is missing."""
    contents = {
        file_format: content
        for file_format in FILE_FORMATS
        if (content := cache.load(f"{key}.{file_format}"))
    }
    return contents if len(contents) == len(FILE_FORMATS) else {}


def _compute_figure_key(panels: Sequence[Panel]) -> str:
    """Hash every field of `panels`, except the index of the rows, which rendering discards."""
    inputs = [
        {
            **vars(panel),
            "rows": (
                list(panel.rows.columns),
                list(map(str, panel.rows.dtypes)),
                panel.rows.to_numpy(dtype=object).tolist(),
            ),
        }
        for panel in panels
    ]
    return compute_blob_key(inputs, _LIBRARIES)
