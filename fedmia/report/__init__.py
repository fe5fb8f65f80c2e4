"""Renders stored results as an HTML page, figures, tables and terminal output."""
