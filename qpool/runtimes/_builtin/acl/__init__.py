"""Arm Compute Library's NEPoolingLayer, NEPooling3dLayer and NEReduceMean."""

from .sve2 import Acl526Sve2, AclSve2
from .v2008 import Acl2008
from .v2502 import Acl2502
from .v5302 import Acl

__all__ = ["Acl", "Acl526Sve2", "Acl2008", "Acl2502", "AclSve2"]
