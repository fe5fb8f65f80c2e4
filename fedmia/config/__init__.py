"""Scenario files and overrides, validated and expanded into cells."""
