"""Layer 6: plots, and the audit's page. It needs the extra `report`."""
