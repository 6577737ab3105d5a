"""A run is a job, its ranks and the content of its data. This package opens runs and checks saved states."""
