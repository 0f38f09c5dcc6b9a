"""A worker: it finds sources, pulls from them and then serves others."""
