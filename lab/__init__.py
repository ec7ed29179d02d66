"""A private OpenStack cloud of real processes, on loopback.

See docs/dev/lab.md.
"""

from lab.cloud import Lab
from lab.errors import LabError
from lab.services import Service
from lab.spec import HOSTS
from lab.spec import Spec

__all__ = ['HOSTS', 'Lab', 'LabError', 'Service', 'Spec']
