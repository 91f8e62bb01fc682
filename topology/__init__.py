"""Topologies as pure data: specs, loading, validation and templates."""
