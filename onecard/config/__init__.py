"""Typed configs: the schema, the YAML files, and how their layers combine."""
