"""Checks an environment, and the nodes of an allocation, before a job runs in it."""

from hpcdl.doctor.checks.examination import Examination, Options, examine

__all__ = ["Examination", "Options", "examine"]
