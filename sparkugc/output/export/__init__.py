"""Copying the current lists to the servers that a site reads. Each section of [export] has a module of its name."""
