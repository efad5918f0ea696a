"""Layer 6: results in words, plots and pages. Drawing needs the extra `report`."""
