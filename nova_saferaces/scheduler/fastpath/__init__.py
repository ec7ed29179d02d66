"""Faster implementations of `scheduler.interfaces`, with the same answers.

Nothing outside imports more of this package than these names.
"""

from nova_saferaces.scheduler.fastpath.candidate_source import CandidateSource
from nova_saferaces.scheduler.fastpath.host_source import HostSource
from nova_saferaces.scheduler.fastpath.purity import Shortcuts
from nova_saferaces.scheduler.fastpath.ranker import Ranker

__all__ = ['CandidateSource', 'HostSource', 'Ranker', 'Shortcuts']
