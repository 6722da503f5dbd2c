"""The factor models: their equations, and the one trainer that fits them across partitions."""
