"""The order of the stages, the gates, and the Python API."""
