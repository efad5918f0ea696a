"""Arm Compute Library's NEPoolingLayer."""

from .sve2 import AclSve2
from .v2008 import Acl2008
from .v2502 import Acl

__all__ = ["Acl", "Acl2008", "AclSve2"]
