"""Settings: their schema, reading them, varying them, and writing them without secrets."""
