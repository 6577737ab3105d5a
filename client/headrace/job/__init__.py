"""The job's schema."""

from headrace.job.batching import Batching, Bucket, Ramp
from headrace.job.changes import Change
from headrace.job.columns import Column
from headrace.job.model import Job, JobLike
from headrace.job.schedules import LearningRate, Mix
from headrace.job.selection import Condition
from headrace.job.sources import Source

__all__ = [
    "Batching",
    "Bucket",
    "Change",
    "Column",
    "Condition",
    "Job",
    "JobLike",
    "LearningRate",
    "Mix",
    "Ramp",
    "Source",
]
