"""Layer 6: results in words, pages and plots. The last two need the extra `report`."""
